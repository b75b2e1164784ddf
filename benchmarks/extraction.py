"""Extraction from a simulated 8-bit recording on disk, relative to the recording's duration."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, best_s

from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import open_recording

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.packets import PacketSpec, encode_samples, synthesize_recording

RATE_HZ = 2.4e6
SECONDS = 10
PACKETS_PER_SECOND = 2


def iter_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "recording.cu8"
        write_recording(path)
        fixed_options = ReadOptions(sample_rate_hz=RATE_HZ, sf=7, bandwidth_hz=125e3)
        for work, options, goal in (
            ("extraction at 2.4 MS/s, SF7 and 125 kHz given", fixed_options, 30),
            ("extraction at 2.4 MS/s, settings searched", ReadOptions(sample_rate_hz=RATE_HZ), 15),
        ):
            ours_s = best_s(partial(extract_packets, path, options), budget_s=3)
            yield Row(work, "real time", ours_s, SECONDS, goal)


def write_recording(path: Path) -> None:
    """SF7 packets of 45 symbols hop over the band, at 0 to 30 dB."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for second in range(SECONDS):
            packets = [
                PacketSpec(
                    (index + rng.uniform(0.1, 0.8)) * RATE_HZ / PACKETS_PER_SECOND,
                    offset_hz=rng.uniform(-9e5, 9e5),
                    snr_db=rng.uniform(0, 30),
                    payload=33,
                )
                for index in range(PACKETS_PER_SECOND)
            ]
            encode_samples(
                synthesize_recording(packets, RATE_HZ, RATE_HZ, seed=second), "cu8"
            ).tofile(file)


def extract_packets(path: Path, options: ReadOptions) -> None:
    usable_count = sum(
        detection.get_rejection_reason() is None
        for detection in PacketExtractor(open_recording(path, options), options)
    )
    if usable_count != SECONDS * PACKETS_PER_SECOND:
        raise RuntimeError(f"Extracted {usable_count} of {SECONDS * PACKETS_PER_SECOND} packets.")
