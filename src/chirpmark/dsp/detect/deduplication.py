"""Suppression of duplicate detections, IQ images and clipping harmonics."""

from math import log10, remainder

from chirpmark.dsp.detect.packet import Packet

# A simultaneous packet with equal symbols that is weaker than this is a receiver spur.
_SPUR_FREE_RANGE_DB = 60


def compute_symbol_samples(packet: Packet, sample_rate_hz: float) -> float:
    return float((1 << packet.sf) * sample_rate_hz / packet.bandwidth_hz)


def is_duplicate_detection(packet: Packet, other: Packet, sample_rate_hz: float) -> bool:
    """Return whether `packet` repeats `other`, or is its IQ image, harmonic or spur."""
    symbol_samples = compute_symbol_samples(packet, sample_rate_hz)
    lag_symbols = (packet.start_sample - other.start_sample) / symbol_samples
    if symbol_samples != compute_symbol_samples(other, sample_rate_hz):
        return _is_same_slope_alias(packet, other, sample_rate_hz)
    if not -packet.n_upchirps - 3 < lag_symbols < other.n_upchirps + 3:
        return False
    chips, bandwidth_hz = 1 << packet.sf, packet.bandwidth_hz
    is_aligned = abs(lag_symbols - round(lag_symbols)) * chips < 3
    is_damaged = bool({"cut", "dropped"} & {*packet.flags, *other.flags})
    # Without an SFD, start_sample and offset_hz are only coarse estimates.
    tolerance_hz = bandwidth_hz / 4 if is_damaged else 3 * bandwidth_hz / chips
    deficit_db = other.snr_db - packet.snr_db
    if deficit_db > _SPUR_FREE_RANGE_DB:
        return True
    if "clipped" in other.flags and is_aligned and deficit_db > 10:
        return True
    if packet.sf != other.sf or not (is_aligned or is_damaged):
        return False
    if ("inverted" in packet.flags) != ("inverted" in other.flags):
        return deficit_db > 6 and abs(packet.offset_hz + other.offset_hz) < tolerance_hz
    is_same_carrier = abs(packet.offset_hz - other.offset_hz) < tolerance_hz
    return is_same_carrier and _get_sort_key(other) <= _get_sort_key(packet)


def _is_same_slope_alias(packet: Packet, other: Packet, sample_rate_hz: float) -> bool:
    """Return whether `packet` is `other` under settings of equal slope, such as SF7 seen as SF9."""
    narrow, wide = sorted((packet, other), key=lambda p: p.bandwidth_hz)
    is_inverted = "inverted" in narrow.flags
    ratio = wide.bandwidth_hz / narrow.bandwidth_hz
    if ratio**2 != 2 ** (wide.sf - narrow.sf) or is_inverted != ("inverted" in wide.flags):
        return False
    # In the narrow packet's symbols and bandwidths.
    lag = (wide.start_sample - narrow.start_sample) / compute_symbol_samples(narrow, sample_rate_hz)
    offset = (wide.offset_hz - narrow.offset_hz) / narrow.bandwidth_hz * (-1 if is_inverted else 1)
    if not -ratio * wide.n_upchirps < lag < narrow.n_upchirps or abs(offset) > (ratio + 1) / 2:
        return False
    if abs(remainder(offset - lag - (ratio - 1) / 2, 1)) * 2**narrow.sf > 3:
        return False
    # A wide alias captures at most a quarter of the power, and a narrow alias all of it.
    is_wide_true = wide.snr_db + 10 * log10(ratio) > narrow.snr_db - 3
    return is_wide_true == (packet is narrow)


def _get_sort_key(packet: Packet) -> tuple[bool, bool, float, float]:
    """The lowest key is kept. Of a preamble split by lost samples, that is the earlier part."""
    dropped, cut, start = "dropped" in packet.flags, "cut" in packet.flags, packet.start_sample
    return not dropped, cut, start if dropped else -packet.snr_db, start
