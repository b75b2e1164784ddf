"""The LoRa_RFFI_dataset of Shen et al. (2022), which the paper uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.text import normalize_unicode
from chirpmark.core.types import Batch
from chirpmark.datasets.base import Dataset
from chirpmark.io.burst_readers import create_shen_batch, parse_radio_config, require_length
from chirpmark.io.shen_file import ShenFile, open_shen_file

_MAX_COPIES = 16


@register("dataset", "shen")
@dataclass(kw_only=True)
class Shen(Dataset):
    """One of Shen's HDF5 files. Copies of a burst share a `group`."""

    def read(self, path: Path) -> Iterator[Batch]:
        file, radio = open_shen_file(path), parse_radio_config(self.radio)
        require_length(path, file.burst_samples, radio)
        groups = _find_copy_groups(file)
        is_split = "path" in self.get_roles(path)
        if is_split and "training_aug" in path.name.lower() and len(set(groups)) == len(groups):
            raise ChirpmarkError(
                f"{path} contains augmented copies that cannot be grouped, so a split could train "
                "and test on the same burst. Use dataset_training_no_aug.h5."
            )
        for label in np.unique(file.labels):
            for rows, bursts in file.iter_bursts(np.flatnonzero(file.labels == label)):
                batch = create_shen_batch(file, normalize_unicode(path.name), rows, bursts, radio)
                yield batch.with_columns(label=np.full(len(rows), str(label)), group=groups[rows])


def _find_copy_groups(file: ShenFile) -> Array:
    """Return, for each row, the first row of its device with an identical stored CFO."""
    singletons = np.arange(len(file.labels))
    if file.cfo_hz is None:
        return singletons
    keys = np.column_stack([file.labels, file.cfo_hz])
    _, first, group, copies = np.unique(
        keys, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    # Augmentation repeats every CFO a few times; a constant or rounded column does not qualify.
    if copies.min() < 2 or copies.max() > _MAX_COPIES or len(first) == len(set(file.labels)):
        return singletons
    return np.asarray(first[group.ravel()])
