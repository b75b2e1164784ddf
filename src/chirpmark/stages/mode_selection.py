"""Selection of the number of modes by a linear classifier's cross-validation error."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib import import_module

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label, subsample_evenly
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.timing import record_timings, time_stage
from chirpmark.core.types import SAMPLES_PER_CHIP, Batch
from chirpmark.stages.base import Stage, get_original_bursts

MODE_COUNTS = (2, 3, 4, 5)
_SAMPLE_BUDGET = 300 * 8192
_MAX_DEVICES = 100
_MIN_BURSTS_PER_DEVICE = 4
_RIDGE_PENALTIES = 10.0 ** np.arange(-2, 3)
"""In units of the mean squared norm of a standardized feature vector."""


def sample_bursts(train: Batch) -> Batch:
    """Return evenly spaced bursts of each device: about 300 in all at SF7, and fewer above."""
    train = get_original_bursts(train)
    device_rows = list(group_rows_by_label(train.columns["label"]).values())[:_MAX_DEVICES]
    burst_samples = train.radio.at_samples_per_chip(SAMPLES_PER_CHIP).burst_samples
    count = max(_SAMPLE_BUDGET // burst_samples // len(device_rows), _MIN_BURSTS_PER_DEVICE)
    return train[np.concatenate([subsample_evenly(rows, count) for rows in device_rows])]


def select_mode_count(
    waveforms: Batch, decompose: Callable[[Array, int], Array], downstream: Sequence[Stage]
) -> int:
    """Return the entry of `MODE_COUNTS` whose model inputs have the lowest ridge error.

    The model inputs are `decompose(waveforms.data, count)`, transformed by copies of the
    `downstream` stages, which are fitted on the same bursts. A tie selects fewer modes.
    """
    labels = waveforms.columns["label"]
    if not 1 < len(set(labels)) < len(labels):
        raise ChirpmarkError(
            "preproc.nm=auto requires at least 2 devices and more bursts than devices; got "
            f"{len(set(labels))} devices and {len(labels)} bursts. Set a number: preproc.nm=4."
        )

    def compute_error(n_modes: int) -> float:
        batch = waveforms.with_data(decompose(waveforms.data, n_modes))
        for stage in deepcopy(downstream):
            if stage.requires_fit:
                stage.fit(batch)
            batch = stage.transform(batch)
        features = batch.data.reshape(len(batch), -1)
        if np.iscomplexobj(features):
            features = np.hstack([features.real, features.imag])
        return compute_loo_ridge_error(features, labels)

    with time_stage(None):
        import_module("sklearn.linear_model")
    # The time of the downstream copies belongs to the selection, not to those stages.
    with record_timings():
        return min(MODE_COUNTS, key=compute_error)


def compute_loo_ridge_error(features: Array, labels: Array) -> float:
    """Return the leave-one-out squared error of a ridge regression onto one-hot labels.

    The error is relative to the targets' variance: near 1 for uninformative `features`
    (burst, feature), and 0 for perfect ones. Unlike accuracy on a small sample, it does not
    saturate.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    targets = (labels[:, None] == np.unique(labels)).astype(float)
    standardized = StandardScaler().fit_transform(features)
    ridge = RidgeCV(_RIDGE_PENALTIES * features.shape[1], gcv_mode="eigen")
    return float(-ridge.fit(standardized, targets).best_score_ / targets.var(axis=0).mean())
