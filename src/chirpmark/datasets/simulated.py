"""The embedded, simulated data set."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import compute_chunk_size
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.threads import parallel_map
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_int, require_number
from chirpmark.datasets.base import PATH_KEYS, Dataset
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.lora.coding import PhyHeader, encode_frame

_RECORDINGS = ("first_day", "another_day", "another_room")
# With symbols=auto. Rendering a waveform costs more than receiving it many times.
_BURSTS_PER_PAYLOAD = 64


@register("dataset", "simulated")
@dataclass(kw_only=True)
class Simulated(Dataset):
    """Simulated devices. A path names one of three simulated recordings of them."""

    simulated = True

    snr_db: float = 48.0
    seed: int = 0
    test_bursts_per_device: int | None = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("dataset.snr_db", self.snr_db, -30, 200)
        require_int("dataset.seed", self.seed, 0, 2**32 - 1)
        for key in PATH_KEYS:
            if invalid := [
                path for path in map(str, self.get_paths(key)) if path not in _RECORDINGS
            ]:
                raise ChirpmarkError(
                    f"dataset.{key} is {invalid[0]!r}, but the simulated data set reads no files: "
                    f"it has {', '.join(_RECORDINGS)}. For files, select a reader: "
                    "dataset=folder, bursts, shen or heltec."
                )
        if None in (self.devices, self.bursts_per_device, self.test_bursts_per_device):
            raise ChirpmarkError(
                "Set dataset.devices, bursts_per_device and test_bursts_per_device."
            )
        burst_count = len(self._get_device_numbers()) * max(
            self.bursts_per_device or 0, self.test_bursts_per_device or 0
        )
        require_int("dataset.devices * bursts_per_device", burst_count, 1, limits.MAX_BURSTS)

    def files(self, path: Path) -> list[Path]:
        return []

    def read(self, path: Path) -> Iterator[Batch]:
        radio = Radio(**{key: value for key, value in self.radio.items() if value is not None})
        recording = _RECORDINGS.index(path.name)
        is_test = self.get_roles(path) == ["test_path"]
        count = (self.test_bursts_per_device if is_test else self.bursts_per_device) or 0
        # Small chunks fit the CPU cache.
        chunk_size = compute_chunk_size(32 * radio.burst_samples)

        def simulate_chunk(job: tuple[int, int]) -> Batch:
            number, start = job
            rng = np.random.default_rng([self.seed, 1, number, recording])
            drift_hz = rng.choice([-1, 1]) * np.exp(rng.uniform(np.log(20), np.log(700)))
            indices = np.arange(start, min(start + chunk_size, count))
            payload_seed = [self.seed, 3, number, recording, start // _BURSTS_PER_PAYLOAD]
            bursts = simulate_bursts(
                draw_impairments(np.random.default_rng([self.seed, 0, number])),
                _draw_symbols(radio, payload_seed) if radio.is_auto else radio,
                indices,
                snr_db=self.snr_db,
                rng=np.random.default_rng([self.seed, 2, number, recording, start]),
                drift_hz=drift_hz if recording else 0.0,
                multipath=path.name == "another_room",
            )
            label = f"sim{number:02d}"
            sources = np.array([f"{path.name}/{label}#{index}" for index in indices])
            return Batch(bursts, radio, {"source": sources, "label": np.full(len(indices), label)})

        starts = range(0, count, chunk_size)
        return parallel_map(simulate_chunk, product(self._get_device_numbers(), starts))

    def _get_device_numbers(self) -> list[int]:
        if isinstance(self.devices, int):
            return list(range(1, self.devices + 1))
        names = self.devices or []
        if not all(name.removeprefix("sim").isdigit() for name in names):
            raise ChirpmarkError(f"dataset.devices must be sim01, sim02, ...; got {names}.")
        return [int(name.removeprefix("sim")) for name in names]


def _draw_symbols(radio: Radio, seed: list[int]) -> Radio:
    """Return `radio` with the header symbols of a random packet."""
    rng = np.random.default_rng(seed)
    payload = rng.bytes(int(rng.integers(13, 64)))
    symbols = encode_frame(payload, PhyHeader(len(payload), 5), radio.sf, ldro=False)
    return replace(radio, symbols=symbols[: radio.symbol_count].tolist())
