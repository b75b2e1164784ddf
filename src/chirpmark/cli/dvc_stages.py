"""The first and last stages of `dvc.yaml`, which read `params.yaml`."""

import sys
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from chirpmark.cli.report import report
from chirpmark.core.errors import ChirpmarkError, format_error
from chirpmark.datasets.base import PATH_KEYS
from chirpmark.runs.run_directory import write_json, write_text
from chirpmark.training.composition import compose_settings
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.data_description import describe_data
from chirpmark.training.splits import create_splits

_STUDY = Path("study")


def _prepare_data(params: dict[str, Any]) -> None:
    """Write the data set's config for the runs, then read and validate its bursts."""
    settings = dict(params["dataset"])
    name = settings.pop("name")
    if name == "simulated":
        del settings["path"]
    pipeline = Path("dvc.yaml").read_text(encoding="utf-8")
    for key in PATH_KEYS if name != "simulated" else ():
        entries = [f"${{dataset.{key}}}"] if settings.get(key) else []
        if isinstance(paths := settings.get(key), list):
            entries = [f"${{dataset.{key}[{index}]}}" for index in range(len(paths))]
        if missing := [entry for entry in entries if entry not in pipeline]:
            raise ChirpmarkError(
                f"Add {', '.join(missing)} to the data stage's deps, so that DVC watches it."
            )
    tracked = {"defaults": [name, "_self_"]} | settings
    write_text(_STUDY / "conf/dataset/tracked.yaml", OmegaConf.to_yaml(tracked))
    experiment = ExperimentConfig(compose_settings(["dataset=tracked"], _STUDY / "conf"))
    splits = create_splits(experiment)
    counts = Counter(label for split in splits.values() for label in split.get_column("label"))
    summary = {"digest": describe_data(experiment, splits)["digest"], "devices": len(counts)}
    write_json(_STUDY / "data.json", summary | {"bursts": counts.total()})


def _write_report(params: dict[str, Any]) -> None:
    """Report on the current grid only: the directory may contain runs of an earlier grid."""
    axes = (params["grid"][axis] for axis in ("preproc", "ws", "selector", "seed"))
    report([_STUDY / "runs" / "-".join(map(str, job)) for job in product(*axes)], _STUDY / "report")


if __name__ == "__main__":
    try:
        params: Any = OmegaConf.to_container(OmegaConf.load("params.yaml"))
        {"data": _prepare_data, "report": _write_report}[sys.argv[1]](params)
    except (ChirpmarkError, OSError) as error:
        sys.exit(f"Error: {format_error(error)}")
