import shutil

import pytest
from helpers.training import PHASE, run_training

from chirpmark import load_model


@pytest.fixture(scope="session")
def phase_run(tmp_path_factory, empty_database):
    """The phase fingerprint of sim01 to sim06 at 48 dB, tested with sim07 and sim08 as unknown."""
    directory = tmp_path_factory.mktemp("phase")
    shutil.copy(empty_database, directory)
    data = "dataset.devices=8", "dataset.bursts_per_device=100", "dataset.unknown=[sim07,sim08]"
    return run_training(directory, *PHASE, *data)


@pytest.fixture(scope="session")
def phase_bundle(phase_run):
    return load_model(phase_run)
