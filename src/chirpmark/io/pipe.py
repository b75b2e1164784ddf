"""Live input: buffering from the start of a command, overrun reports, and ending on a signal."""

import logging
import os
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from chirpmark.core.errors import ChirpmarkError
from chirpmark.io import pipe_relay

logger = logging.getLogger(__name__)

BUFFER_BYTES = 256 << 20
_REPORT_INTERVAL_S = 60.0
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]

_started_readers: dict[str, PipeReader] = {}


def is_pipe(path: str | Path) -> bool:
    """Whether `path` is standard input, a FIFO or a character device."""
    try:
        return path == "-" or stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFIFO, stat.S_IFCHR)  # noqa: PTH116
    except OSError:
        return False


class PipeReader:
    """Buffers up to `BUFFER_BYTES` of a pipe from construction on. A full buffer blocks the source.

    Attributes
    ----------
    arrival_s : float
        The Unix time at which the end of the latest block arrived.
    has_backlog : bool
        Whether the block after it has arrived too.
    """

    def __init__(self, path: str) -> None:
        self.arrival_s, self.has_backlog = time.time(), False
        with ExitStack() as stack:
            source = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, source)
            if os.isatty(source):
                raise ChirpmarkError("Standard input is a terminal. Pipe a recorder into it.")
            control_read, control_write = os.pipe()
            stack.callback(os.close, control_read)
            self._control = os.fdopen(control_write, "wb", buffering=0)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", pipe_relay.__file__, str(BUFFER_BYTES)],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=control_read,
                start_new_session=True,
            )

    def iter_blocks(self, bytes_per_s: float) -> Iterator[bytes]:
        """Yield the pipe's bytes. `bytes_per_s` is the rate of a source that runs in real time."""
        frames, header_format = self._process.stdout, pipe_relay.FRAME_HEADER
        assert frames is not None
        reported_count, report_time_s = 0, -_REPORT_INTERVAL_S
        while len(header := frames.read(header_format.size)) == header_format.size:
            size, arrival_s, overrun_count, source_rate, has_backlog = header_format.unpack(header)
            if size < 0:
                raise ChirpmarkError(f"Could not read the pipe: {os.strerror(-size)}.")
            if size == 0:
                return
            # A source that is much faster than real time is a file, which loses nothing by waiting.
            is_overrun = overrun_count > reported_count and source_rate < 2 * bytes_per_s
            if is_overrun and time.monotonic() - report_time_s >= _REPORT_INTERVAL_S:
                reported_count, report_time_s = overrun_count, time.monotonic()
                logger.warning(
                    f"Input overrun: the buffer of {BUFFER_BYTES / bytes_per_s:.3g} s is full, so "
                    "the recorder is dropping samples. To keep up, set `sf`, `bandwidth_hz` or "
                    "`channels_hz`, or record at a lower rate."
                )
            self.arrival_s, self.has_backlog = arrival_s, has_backlog
            yield frames.read(size)
        raise ChirpmarkError("The process that buffers the pipe was killed. Check the free memory.")

    def stop_input(self) -> None:
        """End the input. What is already buffered is still delivered."""
        self._control.close()

    def close(self) -> None:
        self.stop_input()
        with self._process:
            self._process.kill()


def open_pipe(path: str) -> PipeReader:
    """Return the reader that `drain_pipes` started for `path`, or a new one. Close it after use."""
    return _started_readers.pop(path, None) or PipeReader(path)


@contextmanager
def drain_pipes(paths: Iterable[str]) -> Iterator[None]:
    """Start buffering each pipe in `paths`, and turn the first signal into their end-of-file.

    The block then finishes normally, after which `SystemExit(128 + signal)` is raised. A second
    signal goes to the previous handler. Without a pipe, this has no effect.
    """
    with ExitStack() as stack:
        pipes = dict.fromkeys(filter(is_pipe, paths))
        readers = {path: stack.enter_context(closing(PipeReader(path))) for path in pipes}
        _started_readers.update(readers)
        stack.callback(_started_readers.clear)
        handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS if readers}
        received: list[int] = []

        def restore_handlers() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)

        def stop_readers(number: int, frame: object) -> None:
            received.append(number)
            restore_handlers()
            for reader in readers.values():
                reader.stop_input()

        stack.callback(restore_handlers)
        for number, handler in handlers.items():
            if handler != signal.SIG_IGN:  # As nohup sets it.
                signal.signal(number, stop_readers)
        yield
    if received:
        raise SystemExit(128 + received[0])
