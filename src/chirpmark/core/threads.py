"""Threads for work that releases the GIL, as NumPy and our kernels do."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_PREFIX = "chirpmark"


def get_core_count() -> int:
    """Return the number of cores in this process's CPU affinity."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """`OMP_NUM_THREADS` if set, else every core; 1 inside a worker, so that pools don't nest."""
    if threading.current_thread().name.startswith(_PREFIX):
        return 1
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(requested)) if requested.isdigit() else get_core_count()


def is_global_zero() -> bool:
    """Whether this process has global rank 0. Under DDP, the other ranks only train."""
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    return next(filter(None, ranks), "0") == "0" and os.environ.get("NODE_RANK", "0") == "0"


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map `function` over `items` on a thread pool, in order, with bounded read-ahead."""
    thread_count = get_thread_count()
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count, thread_name_prefix=_PREFIX) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def start_shared_map[T, R](
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: list[T]
) -> Iterator[R]:
    """Start mapping on `pool`. Iteration first runs the items that no worker has begun, last first.

    With one worker fewer than there are cores, the caller's other work has a core of its own.
    """
    futures = [pool.submit(function, item) for item in items]

    def iter_results() -> Iterator[R]:
        indices = reversed(range(len(items)))
        stolen = {index: function(items[index]) for index in indices if futures[index].cancel()}
        for index, future in enumerate(futures):
            yield stolen[index] if index in stolen else future.result()

    return iter_results()
