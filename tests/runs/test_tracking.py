import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import chdir, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient

from chirpmark import ChirpmarkError, load_model
from chirpmark.runs import mlflow_run
from chirpmark.runs.tracked_run import TrackedRun
from chirpmark.runs.tracking_store import connect_store, resolve_uri
from chirpmark.runs.worker import submit_call

pytestmark = pytest.mark.slow


def get_store_uri(directory):
    with chdir(directory):
        return resolve_uri("sqlite:///mlflow.db")


def read_artifact_uris(directory):
    query = "SELECT artifact_location FROM experiments UNION ALL SELECT artifact_uri FROM runs"
    with closing(sqlite3.connect(directory / "mlflow.db")) as db:
        return [uri for (uri,) in db.execute(query)]


def test_logged_model_loads_and_registers_after_move(project, release_v1, monkeypatch):
    bundle_directory, bursts = release_v1 / "bundles/default", np.load(release_v1 / "bursts.npy")
    original = project / "a?b=c %20 #é"
    original.mkdir()
    shutil.copy(project / "mlflow.db", original)
    with TrackedRun(get_store_uri(original), "chirpmark", "name", {}) as run:
        run.log_artifacts([shutil.copytree(bundle_directory, project / "model")])
        run.log_dataset("bursts", "0" * 32)
        run.log_batch({"test/accuracy": 0.5})
        run.log_model(bundle_directory, bursts.shape[1], {"test/accuracy": 0.5, "time/x_s": 1})
    assert not [*project.glob("a")] and not [*original.rglob("*.pkl")]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_store_uri(original))
    mlflow.register_model(f"runs:/{run.run_id}/model", "sensors")

    moved = original.rename(project / "moved, é")
    client, _ = connect_store(uri := get_store_uri(moved), "chirpmark")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    (output,) = client.get_run(run.run_id).outputs.model_outputs
    assert [m.key for m in client.get_logged_model(output.model_id).metrics] == ["test/accuracy"]
    assert len(client.get_metric_history(run.run_id, "test/accuracy")) == 1
    expected = load_model(bundle_directory).identify(bursts)
    for model_uri in f"runs:/{run.run_id}/model", "models:/sensors/1":
        model = mlflow.pyfunc.load_model(model_uri)
        actual = model.predict(bursts)
        assert model.metadata.signature.inputs.inputs[0].shape == (-1, bursts.shape[1])
        for column in "device", "distance":
            assert list(actual[column]) == [prediction[column] for prediction in expected]


def test_database_is_closed_before_rename_in_any_directory(tmp_path, monkeypatch):
    directory, replace, open_files = tmp_path / "a?b%20c", Path.replace, []

    def record_open_files(source, target):
        open_files.append(list(map(os.path.realpath, Path("/proc/self/fd").iterdir())))
        return replace(source, target)

    directory.mkdir()
    monkeypatch.setattr(Path, "replace", record_open_files)
    connect_store(get_store_uri(directory), "chirpmark")

    assert len(open_files) == 1 and not any(".partial" in path for path in open_files[0])
    assert {path.name for path in tmp_path.rglob("*")} <= {
        directory.name,
        "mlflow.db",
        "mlflow.db.lock",
    }


def test_only_own_moved_experiments_are_relocated(release_v1):
    client = MlflowClient(uri := get_store_uri(release_v1))
    client.create_run(client.create_experiment("other", "file:///srv/study/mlartifacts"))
    shared_id = client.create_experiment("shared", "file:///mnt/team/mlartifacts")
    client.create_run(shared_id)
    client.create_run(shared_id, tags={"chirpmark.process": "host 1"})
    before = read_artifact_uris(release_v1)
    connect_store(uri, "chirpmark")

    changed = [
        new for old, new in zip(before, read_artifact_uris(release_v1), strict=True) if old != new
    ]
    assert len(changed) == 1 + 4
    assert all(uri.startswith((release_v1 / "mlartifacts").as_uri()) for uri in changed)
    assert (
        client.get_experiment_by_name("other").artifact_location == "file:///srv/study/mlartifacts"
    )


def test_upload_outlasts_request_timeout(tmp_path, monkeypatch):
    uploads = []

    class SlowUploadHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            info = {"run_id": "slow", "artifact_uri": "mlflow-artifacts:/slow"}
            self.send_json({"run": {"info": info}})

        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(1.2)
            uploads.append(content)
            self.send_json({})

        def send_json(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (file := tmp_path / "weights").write_bytes(b"weights")
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowUploadHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = MlflowClient(f"http://127.0.0.1:{server.server_port}")
        try:
            mlflow_run.MlflowRun(client, "1", "slow").log_artifacts([str(file)])
        finally:
            server.shutdown()
    assert uploads == [b"weights"] and os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"


def test_unusable_database_raises_and_environment_is_unchanged(tmp_path):
    (tmp_path / "mlflow.db").mkdir()
    environment = dict(os.environ)
    with (
        pytest.raises(ChirpmarkError, match=r"tracking\.uri"),
        TrackedRun(get_store_uri(tmp_path), "chirpmark", "name", {}) as run,
    ):
        _ = run.run_id
    assert os.environ == environment


def test_logging_error_warns_once_and_run_finishes(project, capsys):
    with TrackedRun(uri := get_store_uri(project), "chirpmark", "name", {}) as run:
        for value in range(3):
            run.log_batch(params={"immutable": value})
        run.log_batch({"test/accuracy": np.float32(0.5)})
    logged = MlflowClient(uri).get_run(run.run_id)

    assert (logged.info.status, logged.data.metrics) == ("FINISHED", {"test/accuracy": 0.5})
    assert capsys.readouterr().err.count("Tracking failed") == 1


def test_run_of_killed_process_ends_without_it_importing_mlflow(project):
    script = (
        "import os, sys; from chirpmark.runs.tracked_run import TrackedRun\n"
        "TrackedRun('sqlite:///mlflow.db', 'chirpmark', 'name', {}).log_epoch(0, {'val_loss': 2})\n"
        "print('mlflow' in sys.modules, flush=True); os.kill(os.getpid(), 9)"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=project, capture_output=True)
    assert process.stdout == b"False\n"
    client, experiment_id = connect_store(get_store_uri(project), "chirpmark")
    while not (runs := client.search_runs([experiment_id], "attributes.status = 'KILLED'")):
        time.sleep(0.2)
    assert runs[0].data.metrics == {"val/loss_by_epoch": 2}


def test_worker_reports_errors_and_restarts_after_exit():
    with pytest.raises(ChirpmarkError, match="ZeroDivisionError"):
        submit_call("operator:truediv", 1, 0).result()
    with pytest.raises(ChirpmarkError, match="status 3"):
        submit_call("os:_exit", 3).result()
    assert submit_call("operator:add", 1, 2).result() == 3
