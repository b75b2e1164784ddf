"""The bundle's file format: settings in JSON, and arrays in safetensors."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from chirpmark import __version__
from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_digest, compute_file_digest
from chirpmark.core.validation import require_int
from chirpmark.dsp.near_duplicates import SIGNATURE_LENGTH

FORMAT_VERSION = 2
_SETTINGS_FILE, _ARRAYS_FILE = "bundle.json", "arrays.safetensors"

type States = dict[str, dict[str, Array]]
"""Arrays by component and name. The file has them as `component/name`."""


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ChirpmarkError(f"Output '{directory}' already exists. Choose a new directory.")


def write_bundle(directory: Path, settings: dict[str, Any], states: States) -> None:
    """Create `directory` atomically, with a checksum over both files."""
    require_empty_directory(directory)
    settings = {"format": FORMAT_VERSION, "chirpmark": __version__} | settings
    arrays = {
        f"{component}/{name}": np.asarray(array, order="C")
        for component, state in states.items()
        for name, array in state.items()
    }
    with atomic_path(directory.absolute()) as partial:
        partial.mkdir()
        (partial / _ARRAYS_FILE).write_bytes(save(arrays))
        settings["checksum"] = compute_digest(settings, compute_file_digest(partial / _ARRAYS_FILE))
        (partial / _SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def read_bundle(directory: Path) -> tuple[dict[str, Any], States]:
    """Read, verify and migrate a bundle directory, or the one inside a run directory."""
    if (directory / "model" / _SETTINGS_FILE).is_file():
        directory /= "model"
    settings_file, arrays_file = directory / _SETTINGS_FILE, directory / _ARRAYS_FILE
    for file in settings_file, arrays_file:
        if not file.is_file():
            raise ChirpmarkError(f"Missing {file.name}. Pass a run's model directory.")
    require_int("bundle.json's size", settings_file.stat().st_size, 0, limits.MAX_METADATA_BYTES)
    try:
        settings = json.loads(settings_file.read_bytes())
        version, checksum = settings["format"], settings.pop("checksum", None)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ChirpmarkError(f"Corrupt bundle.json: {error!r}. Copy the model again.") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ChirpmarkError(
            f"It has format={version!r}, and the latest that this release reads is "
            f"{FORMAT_VERSION}. Upgrade chirpmark."
        )
    if checksum != compute_digest(settings, compute_file_digest(arrays_file)):
        raise ChirpmarkError(
            "Checksum mismatch: a file is corrupt or edited. Copy the model again."
        )
    states: States = defaultdict(dict)
    for key, array in load_file(arrays_file).items():
        component, _, name = key.partition("/")
        states[component][name] = array
    if version == 1:
        _migrate_format_1(settings, states)
    return settings, states


def _migrate_format_1(settings: dict[str, Any], states: States) -> None:
    """Add format 2's entries in place. `calibration` stays empty: it needs the training data."""
    settings |= {"false_accept": 0.01, "extraction": {}, "plugins": {}}
    states["seen"]["signatures"] = np.empty((0, SIGNATURE_LENGTH), np.float16)
    if settings["gallery"]["name"] == "phase":
        states["gallery"]["warm_offsets"] = np.zeros_like(states["gallery"]["trends"])
    # Enrollment replaced the head as the classifier, yet kept the head's validation metrics.
    if not settings["use_head"] and any(name.startswith("head.") for name in states["model"]):
        settings["validation"] = {}
