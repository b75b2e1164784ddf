"""A paired test of two methods' balanced accuracies, for correlated bursts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.report.intervals import Estimate
from chirpmark.report.results import RunGroup


class Comparison(NamedTuple):
    """A method's balanced accuracy less that of the reference, with two-sided p-values."""

    difference: Estimate
    p_value: float
    adjusted_p_value: float


def compare_groups(groups: Sequence[RunGroup], reference: RunGroup) -> list[Comparison]:
    """Test each of `groups` against `reference`, on the devices and folds that they share.

    All must have been tested on the same data set and split. Their seeds may differ.
    `adjusted_p_value` controls the family-wise error rate over `groups`, by Holm's method. The
    confidence interval of `difference` is not adjusted.
    """
    tests = []
    for group in groups:
        devices = [device for device in reference.devices if device in group.devices]
        folds = [fold for fold in reference.folds if fold in group.folds]
        if not (devices and folds):
            raise ChirpmarkError(f"{group.name!r} and {reference.name!r} share no device and fold.")
        recalls, burst_counts = _tabulate_recalls(group, devices, folds)
        reference_recalls, _ = _tabulate_recalls(reference, devices, folds)
        tests.append(compute_paired_test(recalls, reference_recalls, burst_counts))
    adjusted = adjust_holm([p_value for _, p_value in tests])
    return [Comparison(*test, float(p)) for test, p in zip(tests, adjusted, strict=True)]


def compute_paired_test(
    recalls: Array, reference_recalls: Array, burst_counts: Array
) -> tuple[Estimate, float]:
    """Test whether two methods have the same mean recall over devices.

    A device's bursts are correlated through its temperature and channel, often over a whole
    recording. The sampling unit is therefore the device: this is a paired t-test on the devices'
    differences in recall, which is valid under any correlation within a device. A fold or a seed
    shifts all devices together, so its variance component is added, as in a crossed random-effects
    model, with Satterthwaite's degrees of freedom::

        var = var(device means) / K + sum(max(0, var(level means) - var(interaction) / K) / L)

    for K devices, summed over the folds and each method's seeds, of L levels each.

    Parameters
    ----------
    recalls, reference_recalls : float, shape (device, fold, seed)
        NaN where a device has no test burst, or a run is missing. The seed counts may differ.
    burst_counts : float, shape (device,)
        Each device's test bursts, over all folds.

    Returns
    -------
    difference : Estimate
    p_value : float
    """
    is_tested = ~(np.isnan(recalls).all((1, 2)) | np.isnan(reference_recalls).all((1, 2)))
    first, second = _impute_cells(recalls[is_tested]), _impute_cells(reference_recalls[is_tested])
    differences = first.mean(axis=2) - second.mean(axis=2)
    by_device, device_count = differences.mean(axis=1), len(differences)
    mean = float(by_device.mean())
    if device_count < 2 or not by_device.any():
        half_width = float(device_count < 2)
        return Estimate(mean, mean - half_width, mean + half_width), 1.0

    # Devices can agree by chance when few bursts differ. The bound is McNemar's variance for the
    # fewest discordant bursts that explain the differences.
    replicate_count = max(first.shape[2], second.shape[2])
    bound = np.mean(np.abs(by_device) / burst_counts[is_tested]) / replicate_count
    components = [(max(by_device.var(ddof=1), bound) / device_count, device_count - 1)]
    for table in differences, first.mean(axis=1), second.mean(axis=1):
        if (level_count := table.shape[1]) > 1:
            components.append((_estimate_level_variance(table) / level_count, level_count - 1))
    variances, degrees = np.transpose(components)
    standard_error = variances.sum() ** 0.5
    degree_count = variances.sum() ** 2 / np.sum(variances**2 / degrees)
    half_width = float(standard_error * t.ppf(0.975, degree_count))
    p_value = float(2 * t.sf(abs(mean) / standard_error, degree_count))
    return Estimate(mean, max(-1.0, mean - half_width), min(1.0, mean + half_width)), p_value


def adjust_holm(p_values: Sequence[float]) -> Array:
    """Return the p-values of Holm's step-down procedure, in the order given."""
    order = np.argsort(p_values)
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    return np.asarray(np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)])


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _estimate_level_variance(table: Array) -> float:
    """Return the variance of the columns' effects in a (device, level) table, by ANOVA."""
    level_means = table.mean(axis=0)
    interaction = table - level_means - table.mean(axis=1, keepdims=True) + table.mean()
    interaction_variance = np.sum(interaction**2) / np.prod(np.subtract(table.shape, 1))
    return max(0.0, float(level_means.var(ddof=1) - interaction_variance / len(table)))


def _impute_cells(recalls: Array) -> Array:
    return np.where(np.isnan(recalls), np.nanmean(recalls, axis=(1, 2), keepdims=True), recalls)


def _tabulate_recalls(group: RunGroup, devices: list[str], folds: list[int]) -> tuple[Array, Array]:
    """Return the (device, fold, seed) recalls, and each device's test bursts for one seed."""
    rows = [group.devices.index(device) for device in devices]
    correct, totals = np.zeros((2, len(devices), len(folds), len(group.seeds)))
    for run, matrix in zip(group.runs, group.confusion_matrices, strict=True):
        if run.fold in folds:
            cell = slice(None), folds.index(run.fold), group.seeds.index(run.seed)
            correct[cell], totals[cell] = matrix.diagonal()[rows], matrix.sum(axis=1)[rows]
    return correct / np.where(totals > 0, totals, np.nan), totals.max(axis=2).sum(axis=1)
