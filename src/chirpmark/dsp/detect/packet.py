"""The record of a detected packet."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Packet:
    """A LoRa preamble detected in a recording.

    Attributes
    ----------
    start_sample : float
        Fractional sample index at which the first up-chirp starts.
    sf : int
        Spreading factor.
    bandwidth_hz : float
    offset_hz : float
        Carrier frequency relative to the recording's center frequency.
    snr_db : float
        SNR within `bandwidth_hz`.
    n_upchirps : int
        Preamble length, excluding the sync symbols.
    flags : tuple of str
        Any of "inverted", "clipped", "overlapped", "short", "cut" and "dropped".
    samples : complex64 of shape (n_symbols * 2**sf * 8,), or None
        The first up-chirps at 8 samples per chip, mixed down by `offset_hz`. None if the packet is
        flagged "short", "cut" or "dropped".
    sfd_sample : float or None
        Fractional sample index at which the first down-chirp starts. None if no SFD was found.
    dc_offset : complex
        The receiver's DC offset around the preamble, which was subtracted from `samples`.
    """

    start_sample: float
    sf: int
    bandwidth_hz: float
    offset_hz: float
    snr_db: float
    n_upchirps: int
    flags: tuple[str, ...] = ()
    samples: NDArray[np.complex64] | None = None
    sfd_sample: float | None = None
    dc_offset: complex = 0j
