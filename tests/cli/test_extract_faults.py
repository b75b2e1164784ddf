"""Burst file integrity under signals, concurrent writers and write errors."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import xxhash
from helpers.files import (
    RADIO_FLAGS,
    create_burst_table,
    create_packet_specs,
    generate_noise,
    invoke_cli,
    read_index,
    write_recording,
)

from chirpmark import ChirpmarkError
from chirpmark.extraction import causes, live_writer, stream_check
from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.io.burst_file import open_burst_file
from chirpmark.io.burst_writer import append_bursts
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import open_recording
from chirpmark.io.samples import require_format

WRITER = """
import sys
from pathlib import Path
from chirpmark.io.burst_writer import append_bursts
from helpers.files import create_burst_table
for seed in range(int(sys.argv[2]), int(sys.argv[3])):
    append_bursts(Path(sys.argv[1]), create_burst_table(str(seed), 4, seed=seed))
    print(seed, flush=True)
"""


def start_writer(path, first, stop):
    command = [sys.executable, "-c", WRITER, path, str(first), str(stop)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)


def read_verified_seeds(path):
    """Return the seeds that `WRITER` stored, after verifying their samples."""
    with open_burst_file(path) as bursts:
        for label, rows in bursts.group_rows_by_label().items():
            assert np.array_equal(
                bursts.read_samples(rows, 8192), generate_noise(4, 8192, seed=int(label))
            )
        return {int(recording.label) for recording in bursts.recordings}


@pytest.mark.slow
def test_killed_writer_preserves_committed_bursts(tmp_path):
    path, committed = tmp_path / "a.h5", set()
    for attempt, delay_s in enumerate([0.003, 0.011]):
        with start_writer(path, 1000 * attempt, 1000 * attempt + 999) as writer:
            committed.add(int(writer.stdout.readline()))
            time.sleep(delay_s)
            writer.kill()
            committed |= set(map(int, writer.stdout.read().split()))
        assert read_verified_seeds(path) >= committed
    append_bursts(path, create_burst_table("9999", 4, seed=9999))
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_concurrent_writers_and_reader(tmp_path):
    path = tmp_path / "a.h5"
    with start_writer(path, 0, 20) as first, start_writer(path, 10, 30) as other:
        while first.poll() is None or other.poll() is None:
            if path.exists():
                assert read_verified_seeds(path)
            time.sleep(0.02)
        assert (first.wait(), other.wait()) == (0, 0)
    assert read_verified_seeds(path) == set(range(30))


@pytest.mark.slow
def test_interrupted_pipe_stores_its_packets(tmp_path):
    raw = write_recording(
        tmp_path / "a.cu8", create_packet_specs(0, 0), n_samples=500_000
    ).read_bytes()
    output, pipe = tmp_path / "a.h5", subprocess.PIPE
    command = [sys.executable, "-m", "chirpmark", "extract", "-", "-o", output, "--format", "cu8"]
    with subprocess.Popen([*command, "--json", *RADIO_FLAGS], stdin=pipe, stdout=pipe) as process:
        process.stdin.write(raw)
        process.stdin.flush()
        packets = [json.loads(process.stdout.readline()) for _ in range(2)]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert abs(datetime.fromisoformat(packets[0]["time"]) - datetime.now(UTC)) < timedelta(hours=1)
    assert read_index(output).table["start_sample"].round().tolist() == [5000, 45_000]

    # The recording has its final digest, and so is recognized as a file.
    digest = xxhash.xxh3_128_hexdigest(require_format("cu8").decode_samples(raw).tobytes())
    assert [recording.digest for recording in read_index(output).recordings] == [digest]


@pytest.mark.slow
def test_killed_pipe_keeps_committed_packets(tmp_path):
    raw = write_recording(tmp_path / "a.cu8", create_packet_specs(0, 0), n_samples=500_000)
    output = tmp_path / "a.h5"
    command = [sys.executable, "-m", "chirpmark", "extract", "-", "-o", output, "--format", "cu8"]
    with subprocess.Popen([*command, *RADIO_FLAGS], stdin=subprocess.PIPE) as process:
        process.stdin.write(raw.read_bytes())
        process.stdin.flush()
        try:
            while not output.exists() or len(read_index(output)) < 2:
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    assert read_index(output).table["start_sample"].round().tolist() == [5000, 45_000]


def extract_pipe(raw, output, *flags):
    """Run `extract` in this process, on a named pipe that delivers `raw`."""
    with tempfile.TemporaryDirectory() as directory:
        os.mkfifo(pipe := Path(directory) / "pipe.cu8")
        threading.Thread(target=pipe.write_bytes, args=(raw,), daemon=True).start()
        return invoke_cli("extract", pipe, "-o", output, *flags)


def test_pipe_skips_stored_packets_and_rejects_another_label(tmp_path):
    first, second = (
        write_recording(tmp_path / "a.cu8", create_packet_specs(0, 0), seed=seed).read_bytes()
        for seed in (0, 1)
    )
    output = tmp_path / "a.h5"
    for raw in first, first, second:
        assert extract_pipe(raw, output, *RADIO_FLAGS).exit_code == 0
    assert len(read_index(output)) == 4
    with pytest.raises(ChirpmarkError, match=r"label='b'.*label='pipe'"):
        extract_pipe(first, output, "--label", "b", *RADIO_FLAGS)


def test_pipe_on_full_disk_keeps_earlier_commits(tmp_path, monkeypatch):
    output, commit_bursts = tmp_path / "a.h5", live_writer.commit_bursts
    raw = write_recording(tmp_path / "a.cu8", create_packet_specs(0, 0, 0)).read_bytes()
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def commit_each_burst(path, new, *digests):
        for row in range(len(new)):
            commit_bursts(path, new[[row]])
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 9000, limit[1]))

    monkeypatch.setattr(live_writer, "commit_bursts", commit_each_burst)
    try:
        with pytest.raises(ChirpmarkError, match=os.strerror(errno.EFBIG)):
            extract_pipe(raw, output, *RADIO_FLAGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    with open_burst_file(output) as bursts:
        assert bursts.read_samples([0], 8192).all() and len(bursts) == 1


def test_pipe_at_wrong_rate_is_diagnosed_before_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_check, "_WINDOW_S", 0.05)
    raw = write_recording(
        tmp_path / "a.cu8", create_packet_specs(0), n_samples=400_000
    ).read_bytes()
    monkeypatch.setattr(causes, "_RATES_KHZ", (2048, 1000))
    recording = open_recording(tmp_path / "a.cu8", ReadOptions(sample_rate_hz=2.4e6))
    samples = require_format("cu8").decode_samples(raw)
    live = replace(recording, n_samples=None, iter_chunks=lambda: iter(np.split(samples, 40)))
    messages = []
    monkeypatch.setattr(stream_check.logger, "warning", messages.append)
    for _ in (extractor := PacketExtractor(live, ReadOptions(sf=7))).iter_packet_batches():
        if messages:
            break
    assert extractor.sample_count < len(samples)
    assert "`sample_rate_hz=1000000`" in messages[0]


@pytest.mark.parametrize("spare_bytes", [-200_000, 0, 30_000, 100_000])
def test_full_disk_leaves_file_unchanged(tmp_path, spare_bytes):
    append_bursts(output := tmp_path / "a.h5", create_burst_table("1", 4, seed=1))
    file, before = (
        write_recording(tmp_path / "a.cu8", create_packet_specs(0, 0)),
        output.read_bytes(),
    )
    invoke_cli("extract", file, "-o", tmp_path / "compiled.h5", *RADIO_FLAGS)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + spare_bytes, limit[1]))
    try:
        with pytest.raises(ChirpmarkError, match="File too large"):
            invoke_cli("extract", file, "-o", output, *RADIO_FLAGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert output.read_bytes() == before
    assert not list(tmp_path.glob("*.partial"))


def test_read_only_output_is_rejected():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        file = write_recording(directory / "a.cu8", create_packet_specs(0))
        invoke_cli("extract", file, "-o", directory / "old.h5", *RADIO_FLAGS)
        (directory / "old.h5").chmod(0o444)
        directory.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Root may write anywhere.
        try:
            for output, message in (("new.h5", "Permission denied"), ("old.h5", "read-only")):
                with pytest.raises(ChirpmarkError, match=message):
                    invoke_cli("extract", file, "-o", directory / output, *RADIO_FLAGS)
        finally:
            os.seteuid(user)
