"""The payload-independent phase features of a whole decoded packet."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.phase import wraps
from chirpmark.lora.packet import DecodedPacket, DecodeOptions

_SAMPLES_PER_CHIP = 2

PACKET_OPTIONS = DecodeOptions(samples_per_chip=_SAMPLES_PER_CHIP)
"""Options with which the decoder returns the aligned samples that these functions need."""


def measure_packet_wraps(packet: DecodedPacket | None) -> wraps.WrapResponse | None:
    """Return the response of all the packet's wraps, or None if its symbols are unreliable."""
    if (
        not packet
        or not packet.aligned
        or packet.frame.crc_ok is False
        or packet.frame.is_truncated
    ):
        return None
    samples, symbols = packet.aligned.samples, packet.aligned.symbols
    sf = (samples.shape[1] // packet.aligned.samples_per_chip).bit_length() - 1
    response = wraps.measure_wrap_response(samples.reshape(1, -1), symbols[None], sf)
    return response if response.wrap_count[0] >= wraps.MIN_WRAPS else None


def measure_packet_features(packet: DecodedPacket | None) -> Array:
    """Return a row of the column `packet_features`: float32 features, then their noise variance.

    The row is NaN where there is no usable packet. The phase stage then uses the stored burst.
    """
    if response := measure_packet_wraps(packet):
        return np.append(response.features, response.noise).astype(np.float32)
    features = wraps.project_windows(wraps.get_lags_chips(_SAMPLES_PER_CHIP))
    return np.full(len(features) + 1, np.nan, np.float32)
