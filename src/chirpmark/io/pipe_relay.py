"""A process that drains a pipe into a bounded buffer. `PipeReader` runs this file as a script.

A thread would not do: imports and garbage collection hold the GIL for longer than a receiver's
own buffers last. The source is standard input, and frames are written to standard output.
Descriptor 2 is the read end of a control pipe, whose end-of-file stops the relay.
"""

import os
import select
import signal
import struct
import sys
import threading
import time
from collections import deque

FRAME_HEADER = struct.Struct("<qdqd?")
"""The payload's size, or a negated errno; the Unix time at which its last byte arrived; the number
of overruns so far; the source's rate in bytes per second, measured up to the first overrun; and
whether another frame's worth of bytes is already buffered."""

_FRAME_BYTES = 1 << 20
_BLOCK_OVERHEAD_BYTES = 128
_STOP_DELAY_S = 0.2  # Collects what the source had already written.


class _Relay:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = self._free_bytes = capacity_bytes
        self._blocks: deque[tuple[bytes, float]] = deque()
        self._condition = threading.Condition()
        self._is_finished = False
        self._errno = self._overrun_count = 0
        self._source_rate = 0.0

    def read_source(self) -> None:
        try:
            if os.name == "posix":
                select.select([0], [], [])  # A FIFO reads as ended until it has a writer.
                os.set_blocking(0, True)
            start_s, total_bytes = time.monotonic(), 0
            while block := os.read(0, _FRAME_BYTES):
                arrival_s, total_bytes = time.time(), total_bytes + len(block)
                with self._condition:
                    if self._free_bytes <= 0:
                        if not self._overrun_count:
                            self._source_rate = total_bytes / (time.monotonic() - start_s)
                        self._overrun_count += 1
                        self._condition.wait_for(lambda: self._free_bytes > 0)
                    self._blocks.append((block, arrival_s))
                    self._free_bytes -= len(block) + _BLOCK_OVERHEAD_BYTES
                    self._condition.notify_all()
                    if self._is_finished:
                        return
        except OSError as error:
            self._errno = error.errno or 0
        finally:
            self._finish_input()

    def wait_for_stop(self) -> None:
        os.read(2, 1)
        time.sleep(_STOP_DELAY_S)
        self._finish_input()

    def write_frames(self) -> None:
        with os.fdopen(1, "wb") as output:
            while blocks := self._pop_blocks():
                payload = b"".join(block for block, _ in blocks)
                has_backlog = self._capacity_bytes - self._free_bytes >= _FRAME_BYTES
                status = (blocks[-1][1], self._overrun_count, self._source_rate, has_backlog)
                output.writelines([FRAME_HEADER.pack(len(payload), *status), payload])
                output.flush()
            output.write(FRAME_HEADER.pack(-self._errno, 0.0, 0, 0.0, False))

    def _pop_blocks(self) -> list[tuple[bytes, float]]:
        blocks, size = [], 0
        with self._condition:
            self._condition.wait_for(lambda: self._blocks or self._is_finished)
            while self._blocks and size < _FRAME_BYTES:
                blocks.append(self._blocks.popleft())
                size += len(blocks[-1][0])
            self._free_bytes += size + len(blocks) * _BLOCK_OVERHEAD_BYTES
            self._condition.notify_all()
        return blocks

    def _finish_input(self) -> None:
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()


if __name__ == "__main__":
    # A service manager signals every process of a unit, and the buffer must still be delivered.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    relay = _Relay(int(sys.argv[1]))
    for target in (relay.read_source, relay.wait_for_stop):
        threading.Thread(target=target, daemon=True).start()
    relay.write_frames()
