import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from chirpmark.cli.console import configure_logging

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("MLFLOW_TRACKING_URI", None)

configure_logging()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CHIRPMARK_REAL_DATA")
    if not directory:
        pytest.skip("CHIRPMARK_REAL_DATA does not name a directory of real recordings")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from chirpmark.runs.tracking_store import connect_store

    file = tmp_path_factory.mktemp("tracking") / "mlflow.db"
    connect_store(f"sqlite:///{file}", "chirpmark")
    return file


@pytest.fixture
def project(tmp_path, empty_database):
    """A working directory whose database has its tables already, which saves each test seconds."""
    shutil.copy(empty_database, tmp_path)
    (tmp_path / "mlartifacts").mkdir()
    return tmp_path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small run of the default method, made as a user would. Read it; don't change it."""
    from helpers.training import SMALL, run_cli

    directory = tmp_path_factory.mktemp("trained")
    output, messages = run_cli(directory, "train", *SMALL, "trainer.max_epochs=12")
    (directory / "printed.txt").write_text(messages + output)
    (run,) = directory.glob("outputs/*/*")
    return run


@pytest.fixture
def release_v1(tmp_path):
    """A working directory of the first release: run/, sweep/, bundles/ and the MLflow store."""
    archive = Path(__file__).parent / "fixtures/release-v1.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "release")
    return tmp_path / "release"
