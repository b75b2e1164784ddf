"""A bundle as an MLflow `python_function` model. Logged models store this module's name."""

import platform
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

from chirpmark import __version__
from chirpmark.core.arrays import Array

_OUTPUT_TYPES = {
    "device": "string",
    "distance": "double",
    "decision": "string",
    "known": "boolean",
    "reason": "string",
}


class BundleModel:
    """The `predict` interface that `mlflow.pyfunc` wraps."""

    def __init__(self, directory: str) -> None:
        from chirpmark.inference.bundle import load_model

        self.bundle = load_model(directory)

    def get_raw_model(self) -> Any:
        return self.bundle

    def predict(self, samples: Array) -> Any:
        """Return a DataFrame of `Bundle.identify`'s results for `samples` (burst, sample)."""
        from pandas import DataFrame

        predictions = DataFrame(self.bundle.identify(samples), columns=list(_OUTPUT_TYPES))
        return predictions.astype({"distance": "float64", "known": "boolean"})


def write_model_metadata(directory: Path, logged_model: LoggedModel, burst_samples: int) -> None:
    """Write the `MLmodel` file, which with a bundle's own files makes an MLflow model.

    It names a loader module, since MLflow's other formats for a custom model are a pickle or a
    copy of its code. It lists no requirements, so MLflow never installs a package by name.
    """
    signature = ModelSignature(
        Schema([TensorSpec(np.dtype(np.complex64), (-1, burst_samples))]),
        Schema([ColSpec(kind, name, required=False) for name, kind in _OUTPUT_TYPES.items()]),
    )
    model = Model(
        artifact_path=logged_model.artifact_location,
        run_id=logged_model.source_run_id,
        signature=signature,
        model_uuid=logged_model.model_id,
        model_id=logged_model.model_id,
        metadata={"chirpmark_version": __version__},
    )
    python_version = platform.python_version()
    model.add_flavor("python_function", loader_module=__name__, python_version=python_version)
    model.save(str(directory / "MLmodel"))


def _load_pyfunc(path: str) -> BundleModel:
    """The entry point that MLflow requires of a loader module."""
    return BundleModel(path)
