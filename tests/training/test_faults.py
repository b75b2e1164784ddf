import os
import re
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.training import (
    PHASE,
    QUICK,
    SMALL,
    TINY,
    TINY_CNN,
    list_mlflow_runs,
    read_csv_rows,
    read_metrics,
    read_run_record,
    run_cli,
    run_cli_until_open,
    run_training,
    simulate_batch,
    start_cli,
    wait_until,
    write_dataset_directory,
)

from chirpmark import ChirpmarkError, load_model

pytestmark = pytest.mark.slow


def get_run_statuses(project):
    return [run.info.status for run in list_mlflow_runs(f"sqlite:///{project}/mlflow.db")[1]]


def test_training_resumes_identically_after_sigkill(project):
    overrides = *TINY, *TINY_CNN, "trainer.max_epochs=7"
    arguments = "train", *overrides, "hydra.run.dir=run"
    run_cli_until_open(project, r"\.vmd-.*\.partial/meta\.json", 1, *arguments)
    assert any(project.glob(".chirpmark/cache/.vmd-*.partial"))
    # Killed after the fifth epoch has updated best.ckpt, and before it updates last.ckpt.
    run_cli_until_open(project, r"\.last\.ckpt\..*\.partial", 5, *arguments)
    assert (project / "run/last.ckpt").exists() and not (project / "run/metrics.json").exists()
    with pytest.raises(ChirpmarkError, match=r"last\.ckpt.*resume="):
        run_training(project, *overrides, "resume=run", "seed=1", name="other")

    run = run_training(project, *overrides, "resume=run")

    # A killed process's background worker may create its run after a later one.
    statuses = ["FAILED", "FINISHED", "KILLED", "KILLED"]
    wait_until(lambda: sorted(get_run_statuses(project)) == statuses, timeout_s=60)
    expected = run_training(project, *overrides, "paths.cache=other", name="uninterrupted")
    assert read_csv_rows(run / "predictions.csv") == read_csv_rows(expected / "predictions.csv")
    assert read_run_record(run)["history"] == read_run_record(expected)["history"]
    assert not any(project.glob(".chirpmark/cache/*.partial")) and not any(run.glob("*.ckpt"))


def test_sigkill_while_saving_leaves_no_partial_bundle(project):
    run_cli_until_open(project, r"bundle\.json$", 1, "train", *TINY, *PHASE, "hydra.run.dir=run")
    assert any(project.glob("run/.model*/arrays.safetensors"))
    with pytest.raises(ChirpmarkError):
        load_model(project / "run/model")

    repeated, uninterrupted = (
        run_training(project, *TINY, *PHASE, name=name) for name in ("run", "other")
    )
    assert read_csv_rows(repeated / "predictions.csv") == read_csv_rows(
        uninterrupted / "predictions.csv"
    )


@pytest.mark.parametrize(
    ("signal_number", "sweep"), [(signal.SIGINT, False), (signal.SIGTERM, True)]
)
def test_signal_marks_the_run_killed(project, signal_number, sweep):
    arguments = *TINY, *TINY_CNN, "trainer.max_epochs=9999", *(["-m", "seed=0,1"] if sweep else [])
    process = start_cli(project, "train", *arguments)
    wait_until(lambda: any(project.glob("[om]u*/**/last.ckpt")), process)
    process.send_signal(signal_number)
    _, stderr = process.communicate()

    assert process.returncode == 128 + signal_number and "Traceback" not in stderr
    assert get_run_statuses(project) == ["KILLED"] * (1 + sweep)


def test_failed_write_gives_one_line_and_no_cache_entry(project):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))

    process = start_cli(project, "train", *SMALL, *PHASE, preexec_fn=limit_file_size)
    _, stderr = process.communicate()

    assert process.returncode == 2 and len(stderr.splitlines()) == 1, stderr
    assert [path.name for path in (project / ".chirpmark/cache").iterdir()] == [".locks"]


def test_corrupt_cache_entries_are_recomputed(project):
    first = run_training(project, *TINY, *TINY_CNN, "trainer.max_epochs=1", name="first")
    for index, entry in enumerate(sorted(project.glob(".chirpmark/cache/[a-z]*"))):
        files = sorted(entry.iterdir())
        file = files[index % len(files)]
        content = file.read_bytes()
        half = len(content) // 2
        file.write_bytes(content[:half] + bytes(len(content) - half) * (index % 2))
    second = run_training(project, *TINY, *TINY_CNN, "trainer.max_epochs=1", name="second")

    assert read_run_record(second)["computed"] == read_run_record(first)["computed"]
    assert read_csv_rows(second / "predictions.csv") == read_csv_rows(first / "predictions.csv")


def test_cache_detects_changed_file_with_same_size_and_mtime(project):
    data = write_dataset_directory(project / "data", simulate_batch())
    first = run_training(project, *data, *PHASE, name="first")
    file = project / "data/sim01/bursts.npy"
    stat, bursts = file.stat(), np.load(file)
    bursts[32:] = simulate_batch(devices=["sim02"], count=8, path="another_day").data
    np.save(file, bursts)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    assert read_metrics(first)["test/accuracy"] == 1
    assert read_metrics(run_training(project, *data, *PHASE))["test/accuracy"] < 0.8


def test_concurrent_closed_form_runs_share_a_new_cache_and_import_no_torch(tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    processes = [start_cli(tmp_path, "train", *TINY, *PHASE, env=env) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        stderr = [*pool.map(lambda process: process.communicate()[1], processes)]
    runs = list(tmp_path.glob("outputs/*/*"))

    assert [process.returncode for process in processes] == [0] * 4, stderr
    assert len({(run / "predictions.csv").read_text() for run in runs}) == 1
    assert sum(read_run_record(run)["computed"].count("fit_phase") for run in runs) == 1
    assert get_run_statuses(tmp_path) == ["FINISHED"] * 4
    imports = set(re.findall(r"\| +([\w.]+)$", stderr[0], re.MULTILINE))
    assert "chirpmark.training.calibration" in imports
    assert not imports & {"torch", "pytorch_lightning", "mlflow", "matplotlib", "sklearn"}


def test_moved_project_keeps_its_cache_runs_and_models(tmp_path, trained):
    moved = shutil.copytree(trained.parents[2], tmp_path / "café, moved")
    run = run_training(moved, *SMALL, *QUICK)
    client, (old, _) = list_mlflow_runs(f"sqlite:///{moved}/mlflow.db")

    assert read_run_record(run)["computed"] == []
    assert old.info.artifact_uri.startswith(moved.as_uri())
    bundle = load_model(client.download_artifacts(old.info.run_id, "model", str(tmp_path)))
    assert bundle.devices == ["sim01", "sim02", "sim03"]


def test_cache_clear_removes_only_cache_entries(project):
    run_training(project, *TINY, *PHASE, "paths.cache=.")
    (project / "my-data").mkdir()
    assert "phase" in run_cli(project, "cache", ".", "--clear")[0]
    assert "in 0 entries" in run_cli(project, "cache", ".")[0]
    assert (project / "my-data").exists() and (project / "run/model").exists()
