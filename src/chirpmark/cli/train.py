"""`chirpmark train`."""

import os
import shlex
import sys

from chirpmark.core.threads import is_global_zero
from chirpmark.runs.tracked_run import preload_tracking

# Hydra's flags that only print something.
_QUERY_FLAGS = ("-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "-i", "--info", "-sc")


def train(arguments: list[str]) -> None:
    """Run Hydra on `arguments` and print the results. Exits with 1 if a sweep's job failed."""
    if is_global_zero() and not any(text.partition("=")[0] in _QUERY_FLAGS for text in arguments):
        preload_tracking()
    # Imported after that call, so that the background process starts up meanwhile.
    from chirpmark.runs.summary import format_run_summary, format_sweep_summary
    from chirpmark.training.hydra_app import run_hydra
    from chirpmark.training.sweep import SweepResult

    result = run_hydra(arguments)
    if isinstance(result, SweepResult):
        summary = format_sweep_summary(result.runs) if result.runs else None
    else:
        summary = format_run_summary(result) if result else None
    if result and summary:
        directory = shlex.quote(os.path.relpath(result.directory))
        print(f"{summary}\nSaved in {directory}. Compare runs with: mlflow ui")
        print(f"Next: chirpmark report {directory}")
    if isinstance(result, SweepResult) and result.failure_count:
        sys.exit(1)
