"""Removal of the bursts that a stage rejected."""

from typing import NamedTuple

import numpy as np

from chirpmark.core.types import Batch


class RejectedBurst(NamedTuple):
    """A row of `set_aside.csv`. `source` and `label` are empty if the batch has no such column."""

    reason: str
    source: str = ""
    label: str = ""


def drop_rejected(batch: Batch) -> tuple[Batch, list[RejectedBurst]]:
    """Return the rows whose `reason` column is empty, and a record of each other row.

    A rejected augmented copy is dropped without a record: it has the `source` of its original,
    which may be valid.
    """
    columns = batch.columns
    if "reason" not in columns or not (is_rejected := columns["reason"] != "").any():
        return batch, []
    names = columns.keys() & RejectedBurst._fields
    rows = np.flatnonzero(is_rejected & (columns.get("copy", 0) == 0))
    records = [RejectedBurst(**{name: str(columns[name][row]) for name in names}) for row in rows]
    return batch[~is_rejected], records
