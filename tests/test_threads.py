import threading
from concurrent.futures import ThreadPoolExecutor

from chirpmark.core.threads import start_shared_map


def test_the_caller_runs_each_item_that_a_busy_worker_has_not_begun():
    has_started, is_released, calls = threading.Event(), threading.Event(), []

    def square_item(item):
        calls.append((item, threading.current_thread() is threading.main_thread()))
        if item == 0:
            has_started.set()
            is_released.wait()
        elif item == 1:
            is_released.set()
        return item**2

    with ThreadPoolExecutor(1) as pool:
        results = start_shared_map(pool, square_item, [0, 1, 2, 3])
        has_started.wait()
        assert list(results) == [0, 1, 4, 9]
    assert calls == [(0, False), (3, True), (2, True), (1, True)]
