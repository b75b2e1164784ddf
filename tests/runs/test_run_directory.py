import csv
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from chirpmark import ChirpmarkError
from chirpmark.runs import run_directory as files
from chirpmark.runs.embeddings import write_embeddings
from chirpmark.runs.identity import describe_identity
from chirpmark.runs.summary import format_run_summary, format_sweep_summary


def test_format_1_predictions_get_decisions(release_v1):
    predictions = files.read_run(release_v1 / "run").read_predictions()
    with (release_v1 / "run/predictions.csv").open() as text:
        rows = list(csv.DictReader(text))
    assert list(predictions["decision"] == "accept") == [row["known"] == "True" for row in rows]
    assert list(predictions["distance"]) == [float(row["distance"]) for row in rows]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("run.json", "{", "run.json"),
        ("run.json", '{"format": 2}', "run.json"),
        ("run.json", '{"format": 99}', "format=99"),
        ("metrics.json", "[1]", "metrics.json"),
        ("predictions.csv", "label\na\n", "predictions.csv"),
        ("example.npz", "text", "example.npz"),
    ],
)
def test_corrupt_file_is_named(release_v1, name, text, expected):
    (release_v1 / "run" / name).write_text(text)
    with pytest.raises(ChirpmarkError, match=expected):
        run = files.read_run(release_v1 / "run")
        run.read_predictions()
        run.read_arrays(files.EXAMPLE_FILE)


def test_unfinished_run_is_not_found(release_v1):
    (release_v1 / "run/metrics.json").unlink()
    with pytest.raises(ChirpmarkError, match="release/run"):
        files.find_runs([release_v1 / "run"])


def test_latest_run_may_be_in_any_directory(release_v1, tmp_path):
    shutil.copytree(release_v1 / "run", release_v1 / "outputs/2020-01-01/00-00-00")
    with chdir(release_v1):
        files.record_latest_run(release_v1 / "sweep")
    with chdir(release_v1.rename(tmp_path / "moved")):
        assert [run.directory for run in files.find_runs([])] == [Path("sweep/0"), Path("sweep/1")]
        shutil.rmtree("sweep")
        assert files.find_latest_directory() == Path("outputs/2020-01-01/00-00-00")


def test_csv_cells_are_not_formulas():
    rows = [{"label": label} for label in ("=1+1", "@x", " -2", "a_$b$", -2)]
    lines = files.format_csv(rows, ["label"]).splitlines()
    assert lines[1:] == ["'=1+1", "'@x", "' -2", "a_$b$", "-2"]


def test_stored_embeddings_keep_distances_and_bounded_size(release_v1):
    rng, run = np.random.default_rng(0), files.read_run(release_v1 / "run")
    embeddings = rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 300))
    write_embeddings(run.directory, embeddings, np.array([f"{n:04}" for n in range(1000)]))
    arrays = run.read_arrays(files.EMBEDDINGS_FILE)

    assert arrays["points"].shape == (400, 32)
    expected = pdist(embeddings[arrays["labels"].astype(int)])
    np.testing.assert_allclose(pdist(arrays["points"]), expected, rtol=1e-4)


def test_identity_depends_on_bundle_content_not_path(release_v1):
    config = files.read_run(release_v1 / "sweep/0").record["config"]
    paths = "sweep/0", "sweep/0/model", "sweep/1"
    first, same, other = (describe_identity(config | {"bundle": release_v1 / p}) for p in paths)
    assert first == same != other


def test_summaries_show_open_set_rates_and_noise_accuracy(release_v1):
    run = files.read_run(release_v1 / "run")
    names = "true_accept_rate", "misidentification_rate", "inconclusive_rate", "false_alarms"
    names += "misses", "true_reject_rate"
    run.metrics.update({f"test/{name}": (index + 11) / 1000 for index, name in enumerate(names)})
    run.metrics.update({f"test/accuracy_{snr_db}db": snr_db / 100 for snr_db in (30, 20, 10)})
    run.record["name"] = "[bold]x[/bold] :smile:"

    summary = format_run_summary(run)
    assert all(f"1.{digit}%" in summary for digit in range(1, 7))
    assert all(f"0.{snr_db}0 at {snr_db} dB" in summary for snr_db in (30, 20, 10))
    assert run.record["name"] in format_sweep_summary([run])


@pytest.mark.slow
def test_identity_depends_on_code_that_a_plugin_imports(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import chirpmark, constants\n"
        "from chirpmark.runs.identity import describe_identity\n"
        "@chirpmark.register('preproc', 'custom')\n"
        "class Custom: pass\n"
        "config = {'preproc': {'name': 'custom'}, 'model': {}, 'bundle': None}\n"
        "print(describe_identity(config)['preproc.code'])\n"
    )
    digests = []
    for gain in 1, 20:
        (tmp_path / "constants.py").write_text(f"GAIN = {gain}")
        digests.append(
            subprocess.check_output([sys.executable, "-c", "import plugin"], cwd=tmp_path)
        )
    assert digests[0] != digests[1]


def test_format_2_run_is_read_whole(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/run-v2.tar.xz", tmp_path)
    (run,) = files.find_runs([tmp_path])
    predictions = run.read_predictions()
    is_correct = predictions["device"] == predictions["label"]
    is_accepted, is_enrolled = predictions["decision"] == "accept", predictions["label"] != "sim04"

    assert (run.record["format"], run.fold, run.record["data"]["folds"]) == (2, 1, 3)
    assert run.metrics["test/accuracy"] == np.mean(is_correct[is_enrolled])
    assert run.metrics["test/true_accept_rate"] == np.mean((is_accepted & is_correct)[is_enrolled])
    assert len(run.read_arrays(files.EMBEDDINGS_FILE)["points"]) == len(is_enrolled)
