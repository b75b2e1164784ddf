"""Small simulated runs, in this process or in a subprocess."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from chirpmark.cli.train import train
from chirpmark.core.types import Batch
from chirpmark.datasets.simulated import Simulated

ROOT = Path(__file__).parents[2]
SMALL = ["dataset.devices=3", "dataset.bursts_per_device=40", "dataset.snr_db=70"]
QUICK = ["trainer.max_epochs=2", "robustness=false"]
# Bursts and images a quarter of the default size, for tests that do not depend on the radio.
TINY = [*SMALL, "dataset.radio.sf=5"]
TINY_CNN = ["spec.ws=64", "augment=none", "model.gallery.elsewhere=false", "robustness=false"]
PHASE = ["experiment=phase", "robustness=false"]


def run_training(directory, *overrides, name="run"):
    """Train in `directory`, and return the run or sweep directory."""
    key = "sweep" if "-m" in overrides or "experiment=paper" in overrides else "run"
    with chdir(directory):
        train([*map(str, overrides), f"hydra.{key}.dir={name}"])
    return Path(directory) / name


def start_cli(directory, *arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "chirpmark", *map(str, arguments)],
        cwd=directory,
        env=os.environ | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
    )


def run_cli(directory, *arguments, status=0, env=None):
    """Run `chirpmark ARGUMENTS` in a subprocess, and return its stdout and stderr."""
    process = start_cli(directory, *arguments, env=env)
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr, stderr
    return stdout, stderr


def run_cli_until_open(directory, pattern, count, *arguments):
    """Run the CLI, and SIGKILL it at its `count`-th open of a path that matches `pattern`."""
    script = (
        "import itertools, os, re, sys; from chirpmark.cli.main import main\n"
        "counter = itertools.count(1)\n"
        "sys.addaudithook(lambda event, args: event == 'open'"
        f" and re.search({pattern!r}, str(args[0])) and next(counter) == {count}"
        " and os.kill(os.getpid(), 9))\n"
        "main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    assert subprocess.run(command, cwd=directory, timeout=400).returncode == -signal.SIGKILL


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def read_run_record(run):
    return json.loads((run / "run.json").read_text())


def read_csv_rows(file):
    with file.open(newline="", encoding="utf-8") as text:
        return list(csv.DictReader(text))


def simulate_batch(devices=3, count=40, path="first_day", snr_db=70, sf=7):
    settings = {"devices": devices, "bursts_per_device": count, "snr_db": snr_db}
    dataset = Simulated(path="first_day", radio={"sf": sf}, **settings)
    return Batch.join(list(dataset.read(Path(path))))


def write_dataset_directory(directory, batch, names=None):
    """Write one array of bursts per device, and return the overrides that read them."""
    labels = batch.columns["label"]
    for index, label in enumerate(np.unique(labels)):
        device = directory / (names[index] if names else label)
        device.mkdir(parents=True, exist_ok=True)
        np.save(device / "bursts.npy", batch.data[labels == label])
    return ["dataset=folder", f"dataset.path={directory}"]


def list_mlflow_runs(uri):
    """Return the client, and every run in order of start time."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("chirpmark").experiment_id
    return client, client.search_runs([experiment], order_by=["attributes.start_time"])


def wait_until(condition, process=None, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serve_mlflow(directory):
    """Start an MLflow server on loopback. Yields its URI and its process ID."""
    uri = f"http://127.0.0.1:{(port := find_free_port())}"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"],
        cwd=directory,
        env={k: v for k, v in os.environ.items() if k != "MLFLOW_TRACKING_URI"}
        | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def is_healthy():
        with suppress(OSError), urlopen(f"{uri}/health"):
            return True
        time.sleep(0.2)

    try:
        wait_until(is_healthy, server)
        yield uri, server.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
