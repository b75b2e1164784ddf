"""The exact values of the LoRa bandwidths that data sheets round."""

SUB_GHZ_BANDWIDTHS_HZ = tuple(125e3 / divisor for divisor in (16, 12, 8, 6, 4, 3, 2, 1.5))
"""The bandwidths below 125 kHz of the SX127x, SX126x and LR series."""

WIDEBAND_BANDWIDTHS_HZ = tuple(1625e3 / divisor for divisor in (16, 8, 4, 2, 1))
"""The bandwidths that the SX128x and LR series derive from 1,625 kHz."""

_EXACT_BANDWIDTHS_HZ = {
    float(name): exact_hz
    for exact_hz in SUB_GHZ_BANDWIDTHS_HZ + WIDEBAND_BANDWIDTHS_HZ
    for step_hz in (1, 10, 100, 1000)
    # Rounded either way, as in "41.67 kHz", "41.7 kHz" and the register value BW_041.
    for name in (exact_hz // step_hz * step_hz, -(-exact_hz // step_hz) * step_hz)
    if abs(name - exact_hz) < 0.02 * exact_hz
} | {exact_hz * 64 / 65: exact_hz for exact_hz in WIDEBAND_BANDWIDTHS_HZ[1:]}


def resolve_bandwidth_hz(bandwidth_hz: float) -> float:
    """Return the exact bandwidth that a data sheet's name denotes, or else `bandwidth_hz`.

    For example, 41.7 kHz denotes 125 kHz / 3, and both 812 and 800 kHz denote 812.5 kHz.
    """
    return _EXACT_BANDWIDTHS_HZ.get(round(bandwidth_hz), float(bandwidth_hz))
