"""Data augmentation with AWGN and multipath."""

from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.dsp.channel import add_indoor_multipath, add_noise


@dataclass(frozen=True)
class Augmentation:
    """Adds `copies` of each burst, each with a random channel and an SNR within `snr_db`.

    `multipath` is the fraction of copies that also pass through an indoor channel; true means all.
    `snr_band` is the band in which the noise counts: the LoRa bandwidth (`signal`), or the whole
    sample rate (`sampled`), as in Shen et al.
    """

    copies: int = 0
    snr_db: list[float] | None = None
    multipath: float = False
    snr_band: str = "signal"

    def __post_init__(self) -> None:
        require_int("augment.copies", self.copies, 0, 100)
        if not isinstance(self.multipath, bool):
            require_number("augment.multipath, unless true or false,", self.multipath, 0, 1)
        require_choice("augment.snr_band", self.snr_band, "signal", "sampled")
        if self.snr_db is not None:
            if not isinstance(self.snr_db, list) or len(self.snr_db) != 2:
                raise ChirpmarkError(
                    f"augment.snr_db must be [low,high] or null; got {self.snr_db!r}."
                )
            require_number("augment.snr_db[0]", self.snr_db[0], -30, 200)
            require_number("augment.snr_db[1]", self.snr_db[1], self.snr_db[0], 200)

    def augment_batch(self, batch: Batch, rng: np.random.Generator) -> Batch:
        # The align stage rejects a non-finite burst later.
        with np.errstate(invalid="ignore", over="ignore"):
            bursts, radio = batch.data, batch.radio
            if self.multipath:
                is_faded = rng.permutation(len(batch)) + rng.random() < self.multipath * len(batch)
                bursts = bursts.copy()
                bursts[is_faded] = add_indoor_multipath(
                    bursts[is_faded], sample_rate_hz=radio.sample_rate_hz, rng=rng
                )
            if self.snr_db:
                snr_db = rng.uniform(self.snr_db[0], self.snr_db[1], len(batch))
                band_ratio = radio.samples_per_chip if self.snr_band == "signal" else 1.0
                bursts = add_noise(bursts, snr_db, samples_per_chip=band_ratio, rng=rng)
        return replace_samples(batch, bursts)


def replace_samples(batch: Batch, bursts: Array) -> Batch:
    """Return `batch` with `bursts`, which are its own after a further channel."""
    if (features := batch.columns.get("packet_features")) is not None:
        # They were measured without that channel. NaN selects the burst's own features.
        batch = batch.with_columns(packet_features=np.full_like(features, np.nan))
    return batch.with_data(bursts)
