"""Wall-clock time by stage name."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_seconds: ContextVar[defaultdict[str, float]] = ContextVar("seconds")
_active_stage: ContextVar[str | None] = ContextVar("active_stage", default=None)


@contextmanager
def record_timings() -> Iterator[dict[str, float]]:
    """Collect the seconds of the `time_stage` blocks within."""
    seconds: defaultdict[str, float] = defaultdict(float)
    token = _seconds.set(seconds)
    try:
        yield seconds
    finally:
        _seconds.reset(token)


@contextmanager
def time_stage(name: str | None) -> Iterator[None]:
    """Add a block's time to `name`, and subtract it from the enclosing block. None discards it."""
    seconds, outer = _seconds.get(defaultdict(float)), _active_stage.get()
    token = _active_stage.set(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        elapsed_s = time.perf_counter() - start
        _active_stage.reset(token)
        if name:
            seconds[name] += elapsed_s
        if outer:
            seconds[outer] -= elapsed_s


def compute_time_metrics(
    seconds: dict[str, float], unit_s: float | None = None
) -> dict[str, float]:
    """`time/` and `time_norm/` metrics. `unit_s` defaults to the fastest stage's time."""
    unit_s = unit_s or min(seconds.values())
    seconds = seconds | {"total": sum(seconds.values())}
    return {f"time/{name}_s": value for name, value in seconds.items()} | {
        f"time_norm/{name}": value / unit_s for name, value in seconds.items()
    }


def get_stage_seconds(metrics: dict[str, float]) -> dict[str, float]:
    """Each stage's seconds, read back from a run's metrics."""
    return {
        key.removeprefix("time/").removesuffix("_s"): value
        for key, value in metrics.items()
        if key.startswith("time/") and key != "time/total_s"
    }


def compute_shared_unit_s(runs: list[dict[str, float]]) -> float:
    """The common unit of these runs' `time_norm/` metrics: the fastest stage of any run."""
    return min(min(get_stage_seconds(metrics).values()) for metrics in runs)
