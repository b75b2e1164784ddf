"""Each reader, compared with minimal NumPy or h5py code that returns the same complex64 samples."""

import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import soundfile
from harness import Row, best_s

from chirpmark.datasets.bursts import BurstFile
from chirpmark.datasets.folder import DirectoryDataset
from chirpmark.datasets.shen import Shen
from chirpmark.io.burst_file import BURST_DTYPE, BurstTable, RecordingInfo
from chirpmark.io.burst_writer import append_bursts
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import open_recording

BURST_COUNT, BURST_SAMPLES = 1000, 8192


def iter_rows() -> Iterator[Row]:
    components = np.random.default_rng(0).random(2 * BURST_COUNT * BURST_SAMPLES, np.float32) - 0.5
    with tempfile.TemporaryDirectory() as name:
        yield from _measure_recordings(Path(name), components)
    with tempfile.TemporaryDirectory() as name:
        yield from _measure_datasets(
            Path(name), components.view(np.complex64).reshape(BURST_COUNT, -1)
        )


def _measure_row(
    work: str, baseline: str, read: Callable[[], Iterable], read_baseline: Callable[[], object]
) -> Row:
    elapsed_s = best_s(lambda: deque(read(), maxlen=0), budget_s=0.3)
    return Row(work, baseline, elapsed_s, best_s(read_baseline, budget_s=0.3))


def _measure_recordings(directory: Path, components: np.ndarray) -> Iterator[Row]:
    (components * 255 + 128).astype(np.uint8).tofile(directory / "a.cu8")
    (components * 32767).astype(np.int16).tofile(directory / "a.cs16")
    components.tofile(directory / "a.sigmf-data")
    (directory / "a.sigmf-meta").write_text(json.dumps({"global": {"core:datatype": "cf32_le"}}))
    soundfile.write(directory / "a.wav", components.reshape(-1, 2), 1_000_000, "PCM_16")
    np.save(directory / "a.npy", components.view(np.complex64))

    def read_scaled(
        path: Path, dtype: type, zero: float, full_scale: float, offset: int = 0
    ) -> np.ndarray:
        values = np.fromfile(path, dtype, offset=offset).astype(np.float32)
        if zero:
            values -= zero
        values *= 1 / full_scale
        return values.view(np.complex64)

    for name, read_baseline in {
        "a.cu8": lambda path: read_scaled(path, np.uint8, 127.5, 127.5),
        "a.cs16": lambda path: read_scaled(path, np.int16, 0, 32768),
        "a.wav": lambda path: read_scaled(path, np.int16, 0, 32768, offset=44),
        "a.sigmf-data": lambda path: np.fromfile(path, np.complex64),
        "a.npy": np.load,
    }.items():
        path = directory / name
        yield _measure_row(
            f"read a {path.suffix} recording, 8 million samples",
            "NumPy, the whole file at once",
            lambda path=path: open_recording(path, ReadOptions(sample_rate_hz=1e6)).iter_chunks(),
            lambda path=path, read_baseline=read_baseline: read_baseline(path),
        )


def _measure_datasets(directory: Path, bursts: np.ndarray) -> Iterator[Row]:
    devices, shen, extracted = directory / "devices", directory / "shen.h5", directory / "bursts.h5"
    for i, burst in enumerate(bursts):
        (devices / str(i % 10)).mkdir(parents=True, exist_ok=True)
        burst.tofile(devices / str(i % 10) / f"{i}.cfile")
    row = _measure_row(
        "read a directory of 1,000 bursts",
        "NumPy, file by file",
        lambda: DirectoryDataset().read(devices),
        lambda: np.stack([np.fromfile(f, np.complex64) for f in sorted(devices.glob("*/*"))]),
    )
    yield replace(row, goal=0.8)

    with h5py.File(shen, "w") as file:
        file["data"] = np.hstack([bursts.real, bursts.imag]).astype(np.float64)
        file["label"] = np.arange(BURST_COUNT) // 100 + 1.0

    def read_shen_baseline() -> np.ndarray:
        samples = np.empty(bursts.shape, np.complex64)
        samples.real, samples.imag = np.hsplit(_read_dataset(shen, "data"), 2)
        return samples

    yield _measure_row(
        "read a Shen file of 1,000 bursts", "h5py", lambda: Shen().read(shen), read_shen_baseline
    )

    table = np.zeros(BURST_COUNT, BURST_DTYPE)
    table["first_sample"] = np.arange(BURST_COUNT) * BURST_SAMPLES
    table["sf"], table["bandwidth_hz"], table["n_symbols"] = 7, 125e3, 8
    append_bursts(
        extracted,
        BurstTable([RecordingInfo("a", "a", "a", 1e6, 0.0, False)], table, bursts.ravel()),
    )
    yield _measure_row(
        "read a burst file of 1,000 bursts",
        "h5py",
        lambda: BurstFile().read(extracted),
        lambda: _read_dataset(extracted, "samples"),
    )


def _read_dataset(path: Path, name: str) -> np.ndarray:
    with h5py.File(path) as file:
        return file[name][()]
