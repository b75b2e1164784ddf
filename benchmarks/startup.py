"""Process startup time, and the one-time JIT compilation after an install."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from harness import Row, best_s
from job import time_process


def iter_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        yield Row(
            "`chirpmark --help`", "0.5 s", best_s(lambda: time_process(directory, "--help")), 0.5, 1
        )
        arguments = "train", "dataset.bursts_per_device=10", "trainer.max_epochs=1"
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "kernels")):
            first_s, second_s = (
                time_process(directory / name, *arguments) for name in ("first", "second")
            )
        yield Row(
            "a tiny `train.py`, second process", "the first, which compiles", second_s, first_s
        )
