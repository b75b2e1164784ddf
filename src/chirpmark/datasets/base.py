"""Base class of data sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from chirpmark.core import limits
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import normalize_unicode
from chirpmark.core.types import Batch
from chirpmark.core.validation import require_choice, require_int
from chirpmark.io.read_options import ExtractionSettings

PATH_KEYS = ("path", "test_path", "enroll_path")


@dataclass(kw_only=True)
class Dataset:
    """A source of labeled bursts. Its dataclass fields are its `dataset.*` settings.

    A subclass implements `read`, and `files` if a path is not a single file. Device selection,
    splitting and caching are applied to the result.

    Parameters
    ----------
    path, test_path, enroll_path : str or list of str, optional
        The recordings to train on, to test on, and to enroll further devices from. A list has one
        entry for each session.
    radio : dict
        Fields of `Radio`. A field that is None is read from the data.
    devices : int or list of str, optional
        The number of devices to use, or their labels. Defaults to all.
    bursts_per_device, test_bursts_per_device : int, optional
        The usable bursts to take from each session: of `path` and `enroll_path`, and of
        `test_path`. Defaults to all.
    unknown : list of str
        Labels that are excluded from training, and tested as unknown devices.
    split : {"ordered", "random", "kfold", "session"}
    folds : int, optional
        The number of folds: 5 for `kfold`, and the number of sessions for `session`.
    fold : int, default=0
        The index of the fold to test on.
    enrolled_only : bool, default=False
        With `enroll_path`, classify among the newly enrolled devices only.
    """

    simulated: ClassVar[bool] = False

    path: str | list[str] | None = None
    test_path: str | list[str] | None = None
    enroll_path: str | list[str] | None = None
    radio: dict[str, Any] = field(default_factory=dict)
    devices: int | list[str] | None = None
    bursts_per_device: int | None = None
    test_bursts_per_device: int | None = None
    unknown: list[str] = field(default_factory=list)
    split: str = "ordered"
    folds: int | None = None
    fold: int = 0
    enrolled_only: bool = False

    def __post_init__(self) -> None:
        self._validate_split()
        require_choice("dataset.enrolled_only", self.enrolled_only, True, False)
        if not isinstance(self.devices, list | None):
            require_int("dataset.devices", self.devices, 2, limits.MAX_DEVICES)
        for key in "bursts_per_device", "test_bursts_per_device":
            if getattr(self, key) is not None:
                require_int(f"dataset.{key}", getattr(self, key), 1, limits.MAX_BURSTS)
        if not isinstance(self.unknown, list):
            raise ChirpmarkError(f"dataset.unknown must be a list, such as [{self.unknown}].")
        self.unknown = [normalize_unicode(str(name)) for name in self.unknown]
        if isinstance(self.devices, list):
            self.devices = [normalize_unicode(str(name)) for name in self.devices]
        if invalid_keys := set(self.radio) - {"sf", "bandwidth_hz", "sample_rate_hz", "symbols"}:
            raise ChirpmarkError(f"Unknown parameter dataset.radio.{invalid_keys.pop()}.")

    @property
    def fold_count(self) -> int:
        if self.split == "session":
            return len(self.get_paths("path"))
        return self.folds or 5 if self.split == "kfold" else 1

    def get_paths(self, key: str) -> list[Path]:
        """Return the paths of `path`, `test_path` or `enroll_path`, one for each session."""
        value = getattr(self, key)
        entries = value if isinstance(value, list) else [] if value is None else [value]
        return [Path(str(entry)).expanduser() for entry in entries]

    def get_roles(self, path: Path) -> list[str]:
        """Return which of `PATH_KEYS` specify `path`."""
        return [
            key for key in PATH_KEYS if path.resolve() in map(Path.resolve, self.get_paths(key))
        ]

    def require_paths(self) -> None:
        """Raise `ChirpmarkError` if a path does not exist."""
        for key in () if self.simulated else PATH_KEYS:
            if getattr(self, key) in ("", []):
                raise ChirpmarkError(f"dataset.{key} is empty. Set a path, or null.")
            for path in self.get_paths(key):
                if not path.exists():
                    raise ChirpmarkError(f"dataset.{key}={str(path)!r} does not exist.")

    def _validate_split(self) -> None:
        require_choice("dataset.split", self.split, "ordered", "random", "kfold", "session")
        if self.folds is not None:
            require_int("dataset.folds", self.folds, 2, 1000)
        if self.split in ("ordered", "random"):
            if self.folds or self.fold:
                raise ChirpmarkError("dataset.folds and fold need dataset.split=kfold or session.")
            return
        if self.test_path:
            raise ChirpmarkError(
                f"dataset.split={self.split} tests on dataset.path. Remove dataset.test_path."
            )
        if self.fold_count < 2 or self.folds not in (None, self.fold_count):
            raise ChirpmarkError(
                "dataset.split=session needs a list in dataset.path, with one entry for each of at "
                f"least 2 folds; got dataset.path={self.path!r} and dataset.folds={self.folds}."
            )
        require_int("dataset.fold", self.fold, 0, self.fold_count - 1)

    def get_extraction_settings(self) -> ExtractionSettings:
        """Return how the packets of `path` were extracted, which a bundle remembers."""
        return ExtractionSettings()

    def has_address_labels(self) -> bool:
        """Whether the labels are decoded addresses, of which the sparse ones may be left out."""
        return False

    def files(self, path: Path) -> list[Path]:
        """Return every file that `read` depends on. Their names and contents key the cache."""
        return [path]

    def read(self, path: Path) -> Iterator[Batch]:
        """Yield chunks of complex64 bursts, with `source` and `label` columns.

        All chunks have the same radio and columns. Each device's bursts are in recording order.
        """
        raise NotImplementedError
