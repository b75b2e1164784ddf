"""95% confidence intervals of test scores."""

from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.3f} [{self.low:.3f}, {self.high:.3f}]"


def compute_wilson_interval(proportion: float, trial_count: float) -> Estimate:
    """Return the Wilson score interval, with the counts rounded to integers."""
    from scipy.stats import binomtest

    test = binomtest(round(proportion * round(trial_count)), round(trial_count))
    return Estimate(proportion, *map(float, test.proportion_ci(method="wilson")))


def estimate_score(mean: float, trial_count: float, *replicates: Sequence[float]) -> Estimate:
    """Return `mean` with the widest of several intervals.

    Wilson's covers the sampling of the `trial_count` test bursts. Student's covers the variation
    in each of `replicates`, such as the mean score of each seed and that of each fold.
    """
    from scipy.stats import sem, t

    _, low, high = compute_wilson_interval(mean, trial_count)
    for scores in replicates:
        if len(set(scores)) > 1:
            half_width = t.ppf(0.975, len(scores) - 1) * sem(scores)
            low, high = min(low, mean - half_width), max(high, mean + half_width)
    return Estimate(mean, max(0.0, float(low)), min(1.0, float(high)))
