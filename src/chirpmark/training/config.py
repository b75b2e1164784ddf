"""Validated settings of a run. This module imports no torch, so that errors surface quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component, instantiate_class
from chirpmark.core.types import Radio
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.datasets.augmentation import Augmentation
from chirpmark.datasets.base import Dataset
from chirpmark.pipeline.cache import Cache
from chirpmark.pipeline.preprocessor import STAGE_KINDS, Preprocessor, build_stages

BEST_CHECKPOINT_FILE = "best.ckpt"
ERROR_RATE_KEYS = "false_alarm", "false_accept"
_DEFAULT_ERROR_RATE = 0.01
_STAGE_GROUPS = STAGE_KINDS[1:]
_VALID_KEYS = {*_STAGE_GROUPS, "dataset", "augment", "model", "trainer", "seed", "bundle", "resume"}
_VALID_KEYS |= {*ERROR_RATE_KEYS, "calibrate", "robustness", "cache_limit_gb"}
_VALID_KEYS |= {"paths", "tracking", "paths.cache", "tracking.uri", "tracking.experiment"}


@dataclass(frozen=True)
class FitConfig:
    """The settings under `model.fit`, which docs/configuration.md describes."""

    loss: dict[str, Any]
    optimizer: str = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: str = "constant"
    batch_size: int = 32
    epochs: int = 10
    min_steps: int = 0
    patience: int | None = None

    def __post_init__(self) -> None:
        require_choice("model.fit.optimizer", self.optimizer, "adam", "adamw", "rmsprop")
        require_number("model.fit.lr", self.lr, 1e-9, 10)
        require_number("model.fit.weight_decay", self.weight_decay, 0, 10)
        require_choice("model.fit.schedule", self.schedule, "constant", "one_cycle")
        require_int("model.fit.batch_size", self.batch_size, 2, 65_536)
        require_int("model.fit.epochs", self.epochs, 1, 1_000_000)
        require_int("model.fit.min_steps", self.min_steps, 0, 10**9)
        if self.patience is not None:
            require_int("model.fit.patience", self.patience, 1, 1_000_000)


class ExperimentConfig:
    """The components that a composed config specifies.

    Parameters
    ----------
    settings : mapping
        `conf/config.yaml`, composed and resolved to plain containers.

    Attributes
    ----------
    fit : FitConfig or None
        None for a model that is fitted in closed form.
    error_rates : dict of str to float
        Those of `false_alarm` and `false_accept` that are set, and so replace a bundle's own.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        _reject_unknown_keys(settings)
        require_int("seed", settings["seed"], 0, 2**32 - 1)
        self.error_rates = {k: settings[k] for k in ERROR_RATE_KEYS if settings[k] is not None}
        for key, rate in self.error_rates.items():
            require_number(key, rate, 1e-9, 0.999)
        for key in "robustness", "calibrate":
            require_choice(key, settings[key], True, False)
        self.seed: int = settings["seed"]
        self.false_alarm: float = self.error_rates.get("false_alarm", _DEFAULT_ERROR_RATE)
        self.false_accept: float = self.error_rates.get("false_accept", _DEFAULT_ERROR_RATE)
        self.calibrate: bool = settings["calibrate"]
        self.robustness: bool = settings["robustness"]
        self.cache = Cache(_expand_path(settings["paths"]["cache"]), settings["cache_limit_gb"])
        self.bundle = _resolve_path("bundle", settings["bundle"])
        self.resume = _resolve_path("resume", settings["resume"])
        self.dataset: Dataset = build_component("dataset", settings["dataset"])
        if self.calibrate and not (self.bundle and self.dataset.path):
            raise ChirpmarkError(
                "calibrate=true needs bundle, and its training data in dataset.path."
            )
        self.preprocessor = Preprocessor(build_stages({k: settings[k] for k in _STAGE_GROUPS}))

        augment = dict(settings["augment"])
        self.masks: dict[str, int] = augment.pop("masks", {})
        self.augment = instantiate_class("augment", Augmentation, augment)
        self.model = dict(settings["model"])
        fit = self.model.pop("fit", None)
        self.fit: FitConfig | None = fit and instantiate_class("model.fit", FitConfig, fit)
        self.gallery = self.model.pop("gallery", {"name": "gaussian"})
        self.trainer = dict(settings["trainer"])
        if self.trainer.get("max_epochs") is not None:
            require_int("trainer.max_epochs", self.trainer["max_epochs"], 1, 1_000_000)

        if self.dataset.path is None and not (self.bundle and self.dataset.test_path):
            raise ChirpmarkError("Missing dataset.path: set it to the location of the data set.")
        self.dataset.require_paths()
        radio = self.dataset.radio
        if radio.get("sf") is not None and radio.get("symbols") is not None:
            self.validate_stages(Radio(radio["sf"], symbols=radio["symbols"]))

    def validate_stages(self, radio: Radio) -> None:
        """Raise `ChirpmarkError` if a stage's settings are incompatible with `radio`."""
        input_radio = None if self.bundle else radio
        for kind in _STAGE_GROUPS:
            input_radio = input_radio and self.preprocessor.stages[kind].check_radio(input_radio)


def _reject_unknown_keys(settings: Mapping[str, Any]) -> None:
    """Hydra accepts any key from a user's YAML file, so a typo would be ignored silently."""
    if "experiment" in settings:
        raise ChirpmarkError(
            "The experiment's YAML file needs this line before its first key: # @package _global_"
        )
    nested_keys = [f"{group}.{key}" for group in ("paths", "tracking") for key in settings[group]]
    for key in map(str, [*settings, *nested_keys]):
        if key not in _VALID_KEYS and not key.startswith("_"):
            raise ChirpmarkError(f"Unknown config key {key!r}. Prefix custom keys with _.")


def _expand_path(value: object) -> Path:
    return Path(str(value)).expanduser()


def _resolve_path(key: str, value: object) -> Path | None:
    if value is not None and (value == "" or not _expand_path(value).exists()):
        raise ChirpmarkError(f"{key}={str(value)!r} does not exist. Check the path.")
    return None if value is None else _expand_path(value)
