import logging
import os
import random
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.training import (
    PHASE,
    ROOT,
    SMALL,
    TINY,
    TINY_CNN,
    list_mlflow_runs,
    read_csv_rows,
    read_metrics,
    simulate_batch,
    write_dataset_directory,
)
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import chirpmark


@pytest.fixture(autouse=True)
def enter_project(project, monkeypatch):
    monkeypatch.chdir(project)


def capture_global_state():
    import mlflow

    names = "", "chirpmark", "pytorch_lightning", "lightning_fabric"
    return {
        "python_rng": random.getstate(),
        "numpy_rng": repr(np.random.get_state()[1:]),  # noqa: NPY002
        "torch_rng": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "loggers": [(log.level, log.handlers[:]) for log in map(logging.getLogger, names)],
        "warnings": warnings.filters[:],
        "signals": [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))],
        "environment": dict(os.environ),
        "directory": Path.cwd(),
        "mlflow": (mlflow.get_tracking_uri(), mlflow.active_run()),
    }


@pytest.mark.slow
def test_train_gives_the_cli_metrics_and_preserves_global_state(project, trained, request):
    shutil.copytree(trained.parents[2] / ".chirpmark/cache", project / ".chirpmark/cache")
    (project / "caller").mkdir()
    (project / "caller/own.yaml").write_text("time: ${now:}")
    request.addfinalizer(lambda: OmegaConf.clear_resolver("now"))
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    import pytorch_lightning  # noqa: F401

    with initialize_config_dir(str(project / "caller"), version_base="1.3"), torch.no_grad():
        OmegaConf.register_new_resolver("now", lambda *_: "the caller's", replace=True)
        before = capture_global_state()
        run = chirpmark.train(*SMALL, "trainer.max_epochs=12", "+trainer.deterministic=true")
        second = chirpmark.train(*TINY, *PHASE, directory=Path("second, run"))
        assert capture_global_state() == before
        assert compose("own").time == "the caller's"

    expected = {key: value for key, value in read_metrics(trained).items() if "time" not in key}
    assert expected.items() <= run.metrics.items() and run.metrics == read_metrics(run.directory)
    assert read_csv_rows(run.directory / "predictions.csv") == read_csv_rows(
        trained / "predictions.csv"
    )
    assert run.model.devices == ["sim01", "sim02", "sim03"] and "balanced" in str(run)
    assert second.directory == project / "second, run"
    _, tracked = list_mlflow_runs(f"sqlite:///{project}/mlflow.db")
    assert [(r.info.run_id, r.info.status) for r in tracked] == [
        (run.run_id, "FINISHED"),
        (second.run_id, "FINISHED"),
    ]


@pytest.mark.slow
def test_keyboard_interrupt_is_raised_and_stays_enabled(project):
    handler = signal.getsignal(signal.SIGINT)
    callback = "trainer.callbacks=[{_target_:helpers.callbacks.PressCtrlC}]"
    with pytest.raises(KeyboardInterrupt):
        chirpmark.train(*TINY, *TINY_CNN, "preproc=none", "selector=none", callback)
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.slow
def test_redefined_notebook_stage_is_not_read_from_the_cache():
    source = """
@dataclass
class Samples(chirpmark.Stage):
    def transform(self, batch):
        return batch.with_data(abs(batch.data[:, 100 : 100 + {width}]))
chirpmark.register("spec", "notebook_samples")(Samples)
"""
    overrides = "preproc=none", "spec=none", "spec.name=notebook_samples", "selector=none"
    for width in 4, 6:
        namespace = {"__name__": "__main__", "chirpmark": chirpmark}
        exec("from dataclasses import dataclass" + source.format(width=width), namespace)
        run = chirpmark.train(*TINY, *overrides, "model=lda", *TINY_CNN[1:])
        assert run.model.model.input_shape == (width,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=0,1"], "seed"),
        (["experiment=paper"], r"hydra\.mode"),
        (["preproc.nm=0"], r"preproc\.nm"),
        (["--multirun"], "--multirun"),
        ([["seed=1"]], "KEY=VALUE"),
        (["tracking.uri=http://me:hunter2@127.0.0.1:1"], "MLFLOW_TRACKING_PASSWORD"),
    ],
)
def test_invalid_overrides_raise(overrides, message):
    with pytest.raises(chirpmark.ChirpmarkError, match=message):
        chirpmark.train(*overrides)


def test_load_dataset_returns_the_usable_bursts(project):
    batch = simulate_batch(devices=2, count=6)
    batch.data[1], batch.data[8] = 0, batch.data[7]
    overrides = write_dataset_directory(project / "data", batch)

    loaded = chirpmark.load_dataset(*overrides, "dataset.bursts_per_device=4")

    rows = [0, 2, 3, 4, 6, 7, 9, 10]
    np.testing.assert_array_equal(loaded.data, batch.data[rows])
    assert loaded.columns["label"].tolist() == batch.columns["label"][rows].tolist()
    assert loaded.radio == batch.radio and loaded.data.flags.writeable
    assert chirpmark.corrected(loaded).shape == loaded.data.shape
    with pytest.raises(chirpmark.ChirpmarkError, match="path_key"):
        chirpmark.load_dataset(*overrides, path_key="test_path")


def test_listed_paths_need_no_hydra_quoting(project):
    names = "données (1)", "2024.10"
    for name, path in zip(names, ("first_day", "another_day"), strict=True):
        write_dataset_directory(project / name, simulate_batch(2, 3, path))
    loaded = chirpmark.load_dataset("dataset=folder", f"dataset.path=[{', '.join(names)}]")
    assert np.bincount(loaded.columns["session"]).tolist() == [6, 6]


def test_data_module_reshuffles_in_a_plain_loop():
    datamodule = chirpmark.BurstDataModule(*TINY, *TINY_CNN, "preproc=none", "selector=none")
    loader = datamodule.train_dataloader()
    first, second = (torch.cat([targets for _, targets in loader]) for _ in range(2))

    assert first.bincount().tolist() == second.bincount().tolist() == [28] * 3
    assert not torch.equal(first, second)
    assert next(iter(loader))[0].shape[1:] == datamodule.input_shape == (64, 64)
    assert datamodule.devices == ["sim01", "sim02", "sim03"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_documented_examples_run():
    namespace = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    ):
        exec(code, namespace)
    assert namespace["probabilities"].shape == (160, 4) and namespace["trainer"].current_epoch == 2


@pytest.mark.slow
def test_example_notebook_runs(project):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "examples/python_api.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    nbclient.NotebookClient(notebook).execute(cwd=project, env=os.environ | {"PATH": path})

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    accuracies = re.findall(
        r"^(?:phase fingerprint|VMD and CNN|Accuracy o.*): ([\d.]+)$", text, re.M
    )
    assert len(accuracies) == 4 and min(map(float, accuracies)) > 0.6
