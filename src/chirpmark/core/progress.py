"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def track_progress(
    description: str, total: int | None, unit: str = "burst"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar. It shows only on a terminal, and for slow work."""
    from tqdm import tqdm

    with tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=(total or 0) > 99_999,
        leave=False,
        delay=0.5,
        disable=None,
    ) as bar:
        yield bar.update
