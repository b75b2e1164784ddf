import itertools

import pytest
from helpers.run_records import write_run

from chirpmark.runs.run_directory import read_run


@pytest.fixture
def create_run(release_v1, tmp_path):
    """`write_run`, for variants of the paper's method with `spec.ws=256`."""
    template, numbers = read_run(release_v1 / "run"), itertools.count()
    template.record["config"]["spec"]["ws"] = 256
    return lambda *overrides, **options: write_run(
        template, tmp_path / f"runs/{next(numbers)}", *overrides, **options
    )
