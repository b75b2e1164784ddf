"""A background process for work that a run should not wait for.

Importing MLflow and Matplotlib takes seconds, and holds the GIL, so a thread would not help.
`multiprocessing` is not used because it would import the caller's main script again. Requests and
replies are JSON lines, and requests run in order.
"""

import atexit
import gc
import itertools
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from chirpmark.core.errors import ChirpmarkError, format_error


def submit_call(function: str, *arguments: Any) -> Future[Any]:
    """Call `function`, given as `module:name`, in the background process.

    The arguments and the result are JSON values. The call has the caller's current working
    directory and environment. Its error is raised by the future, as a `ChirpmarkError`.
    """
    worker = _start_worker(os.getpid())
    if worker.has_exited:
        _start_worker.cache_clear()
        worker = _start_worker(os.getpid())
    return worker.submit_request([function, arguments, str(Path.cwd()), dict(os.environ)])


class _Worker:
    def __init__(self) -> None:
        self.has_exited = False
        self._pending: dict[int, Future[Any]] = {}
        self._request_ids = itertools.count()
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        threading.Thread(target=self._read_replies, daemon=True).start()

    def submit_request(self, request: list[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        request_id = next(self._request_ids)
        # The leading newline ends any request whose write a signal interrupted.
        line = f"\n{json.dumps([request_id, *request])}\n".encode()
        assert self._process.stdin
        with self._lock, suppress(BrokenPipeError):
            self._pending[request_id] = future
            self._process.stdin.write(line)
            self._process.stdin.flush()
        if self.has_exited:
            self._fail_pending()
        return future

    def _read_replies(self) -> None:
        assert self._process.stdout
        for request_id, result, error in _iter_messages(self._process.stdout):
            if error is None:
                self._pending.pop(request_id).set_result(result)
            else:
                self._pending.pop(request_id).set_exception(ChirpmarkError(error))
        self._process.wait()
        self.has_exited = True
        self._fail_pending()

    def _fail_pending(self) -> None:
        message = f"The background process exited with status {self._process.returncode}"
        with suppress(KeyError):
            while True:
                self._pending.popitem()[1].set_exception(ChirpmarkError(message))


@cache
def _start_worker(pid: int) -> _Worker:
    """Cached by `pid`, so that a forked process does not share its parent's pipes."""
    return _Worker()


def _iter_messages(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    """Skip empty lines, and those that a killed or interrupted writer left incomplete."""
    for line in lines:
        try:
            yield json.loads(line)
        except json.JSONDecodeError:
            continue


def _serve_requests() -> None:
    """Run requests until the parent closes the pipe, which it also does by being killed."""
    # A cluster scheduler signals every process of a job. The parent must still end its runs.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    # Imports create many long-lived objects, and collections would scan them repeatedly.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for request_id, function, arguments, directory, environment in _iter_messages(sys.stdin.buffer):
        try:
            os.chdir(directory)
            os.environ.clear()
            os.environ.update(environment, OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true")
            reply = [request_id, pkgutil.resolve_name(function)(*arguments), None]
        except Exception as error:
            reply = [request_id, None, format_error(error)]
        with suppress(BrokenPipeError):
            replies.write(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    _serve_requests()
