"""What the first release stored opens with the same results."""

import csv
import json
from urllib.request import url2pathname

import pytest

from chirpmark import load_model
from chirpmark.cli.main import app


def test_bundles_give_the_stored_devices_distances_and_rejections(release_v1):
    stored = json.loads((release_v1 / "predictions.json").read_text())
    assert len(stored) == 7
    assert {row["known"] for rows in stored.values() for row in rows} == {True, False}
    for name, expected in stored.items():
        actual = load_model(release_v1 / name).identify(release_v1 / "bursts.npy")
        for row, expected_row in zip(actual, expected, strict=True):
            assert row["device"] == expected_row["device"], name
            # Gray levels round differently on other instruction sets.
            assert row["distance"] == pytest.approx(expected_row["distance"], rel=0.02), name
            assert (row["known"] is False) == (expected_row["known"] is False), name


@pytest.mark.slow
def test_run_and_sweep_directories_report_their_stored_metrics(release_v1, monkeypatch):
    monkeypatch.chdir(release_v1)
    app(["report", "run", "sweep"], standalone_mode=False)
    with (release_v1 / "report/results.csv").open(encoding="utf-8-sig") as file:
        actual = sorted(float(row["time/total_s"]) for row in csv.DictReader(file))
    files = [release_v1 / name / "metrics.json" for name in ("run", "sweep/0", "sweep/1")]
    expected = sorted(json.loads(file.read_text())["time/total_s"] for file in files)
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_moved_mlflow_store_keeps_its_runs_and_artifacts(release_v1):
    from chirpmark.runs.tracking_store import connect_store

    client, experiment_id = connect_store(f"sqlite:///{release_v1}/mlflow.db", "chirpmark")
    assert len(client.search_runs([experiment_id])) == 4
    run = client.get_run(json.loads((release_v1 / "run/run.json").read_text())["mlflow_run"])
    expected = json.loads((release_v1 / "run/metrics.json").read_text())
    assert {key: run.data.metrics[key] for key in expected} == expected
    model_path = url2pathname(f"{run.info.artifact_uri}/model", require_scheme=True)
    assert load_model(model_path).devices == ["sim01", "sim02", "sim03"]
