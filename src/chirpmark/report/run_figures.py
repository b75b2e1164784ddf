"""The figures of a run directory, rendered by the background process while the run continues."""

from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from chirpmark.runs.worker import submit_call

_MODULE = "chirpmark.report.figures.run"


def preload_run_figures() -> None:
    """Start importing Matplotlib in the background process."""
    submit_call(f"{_MODULE}:preload_renderer")


def submit_run_figures(directory: Path, record: Mapping[str, Any]) -> Future[None]:
    """Start writing `confusion.png` and, if the run selected tiles, `tiles.png`."""
    fields = {key: record[key] for key in ("name", "data", "devices", "confusion", "learned")}
    return submit_call(f"{_MODULE}:save_run_figures", str(directory), fields)
