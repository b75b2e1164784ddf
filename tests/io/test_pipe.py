import os
import signal
import threading
from contextlib import closing

import pytest

from chirpmark.io import pipe
from chirpmark.io.pipe import drain_pipes, open_pipe

DATA = bytes(range(256)) * 16_384  # 4 MiB, far more than the kernel buffers.


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def read_pipe(path, bytes_per_s=1e6):
    with closing(open_pipe(str(path))) as reader:
        return b"".join(reader.iter_blocks(bytes_per_s))


def test_pipe_is_drained_before_it_is_read(fifo):
    with drain_pipes([str(fifo)]):
        fifo.write_bytes(DATA)
        assert read_pipe(fifo) == DATA


def test_backlog_is_reported_only_while_another_block_is_buffered(fifo):
    with drain_pipes([str(fifo)]):
        fifo.write_bytes(DATA * 2)
        with closing(open_pipe(str(fifo))) as reader:
            backlogs = [reader.has_backlog for _ in reader.iter_blocks(1e6)]
    assert any(backlogs) and not backlogs[-1]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_input_and_keeps_the_buffer(fifo, signal_number, request):
    # A shell's background job inherits SIG_IGN for SIGINT, which drain_pipes respects.
    inherited = signal.signal(signal_number, handler := signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal_number, inherited))
    with (
        pytest.raises(SystemExit) as exit_info,
        drain_pipes([str(fifo)]),
        fifo.open("wb") as writer,
    ):
        writer.write(DATA)
        writer.flush()
        signal.raise_signal(signal_number)
        assert signal.getsignal(signal_number) == handler
        actual = read_pipe(fifo)
    assert actual == DATA
    assert exit_info.value.code == 128 + signal_number


@pytest.mark.parametrize(("bytes_per_s", "warning_count"), [(1e12, 1), (1.0, 0)])
def test_overrun_is_reported_only_for_a_real_time_source(
    fifo, monkeypatch, bytes_per_s, warning_count
):
    warnings = []
    monkeypatch.setattr(pipe, "BUFFER_BYTES", 100_000)
    monkeypatch.setattr(pipe.logger, "warning", warnings.append)
    with drain_pipes([str(fifo)]):
        (writer := threading.Thread(target=fifo.write_bytes, args=(DATA,), daemon=True)).start()
        writer.join(0.5)
        assert writer.is_alive()
        assert read_pipe(fifo, bytes_per_s) == DATA
    assert len(warnings) == warning_count
