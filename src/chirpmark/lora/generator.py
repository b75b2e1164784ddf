"""The waveform of a whole packet from a simulated transmitter."""

import math
from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array, split_chunks
from chirpmark.dsp.channel import compute_phasor
from chirpmark.dsp.simulator import PLL_RESPONSE_CHIPS, TransmitterImpairments
from chirpmark.lora import coding, preamble

LEAD_CHIPS = 8
"""Chips of unmodulated carrier before the first up-chirp."""

# The anti-aliasing filter's half-length in output samples, and its taps per output sample.
_FILTER_HALF_LENGTH = 6
_FILTER_OVERSAMPLING = 8
_BLOCK_SAMPLES = 1 << 15  # The intermediate arrays stay in the CPU cache.


@dataclass(frozen=True)
class PacketLayout:
    """A packet as a sequence of linear chirp segments, each of which starts with a frequency step.

    All arrays have shape (segment,). Time 0 is the start of the first up-chirp. Frequencies are in
    cycles per chip, and slopes in cycles per chip squared.
    """

    start_chips: Array
    phase_cycles: Array
    frequency: Array
    slope: Array
    frequency_step: Array
    end_chips: float


def build_packet_layout(
    payload: bytes, sf: int, bandwidth_hz: float, *, sync_word: int, codeword_bits: int = 5
) -> PacketLayout:
    """Encode `payload` with an explicit header, a CRC, and the data sheets' preamble and LDRO."""
    chips = 1 << sf
    header = coding.PhyHeader(len(payload), codeword_bits)
    frame = coding.encode_frame(payload, header, sf, coding.is_ldro_recommended(sf, bandwidth_hz))
    leading = np.pad(preamble.encode_sync_word(sync_word, sf), (count_upchirps(sf), 0))
    trailing = np.r_[np.ones(preamble.count_fine_sync_symbols(sf)), frame]

    # Rows of (length in chips, initial frequency, direction). An up-chirp wraps once.
    segments = [(float(LEAD_CHIPS), 0.0, 0)]
    sfd = [(chips, 0.5, -1), (chips, 0.5, -1), (chips / 4, 0.5, -1)]
    for symbols, suffix in ((leading, sfd), (trailing, [])):
        for shift in symbols.tolist():
            segments += [(chips - shift, shift / chips - 0.5, 1), (shift, -0.5, 1)]
        segments += suffix
    lengths, frequency, direction = np.array([row for row in segments if row[0]]).T
    final_frequency = frequency + direction * lengths / chips
    ends_chips = np.cumsum(lengths) - LEAD_CHIPS
    cycles = lengths * (frequency + final_frequency) / 2
    return PacketLayout(
        start_chips=ends_chips - lengths,
        phase_cycles=np.cumsum(cycles) - cycles,
        frequency=frequency,
        slope=direction / chips,
        frequency_step=frequency - np.r_[0.0, final_frequency[:-1]],
        end_chips=float(ends_chips[-1]),
    )


def count_upchirps(sf: int) -> int:
    """Return the preamble length that the SX126x data sheet recommends."""
    return 12 if sf < 7 else 8


def synthesize_packet(
    device: TransmitterImpairments,
    layout: PacketLayout,
    chip_rate_hz: float,
    sample_rate_hz: float,
    start_sample: float,
) -> Array:
    """Sample a packet with the impairments of `device`, without CFO or noise.

    A chirp segment is narrowband at every instant, so an anti-aliasing filter leaves it unchanged.
    The filter is therefore evaluated only for the samples near a frequency step.

    Parameters
    ----------
    device : TransmitterImpairments
    layout : PacketLayout
    chip_rate_hz : float
        The bandwidth, including the transmitter's clock error.
    sample_rate_hz : float
    start_sample : float
        The fractional index at which the first up-chirp starts. The carrier starts `LEAD_CHIPS`
        earlier.

    Returns
    -------
    complex64 ndarray, shape (sample,)
        Unit amplitude. It ends just after the packet.
    """
    # Below two samples per chip, a real anti-aliasing filter lets the band edges alias.
    decimation = math.ceil(1.99 * chip_rate_hz / sample_rate_hz)
    step_chips, start = chip_rate_hz / sample_rate_hz / decimation, start_sample * decimation
    length = math.ceil(start + layout.end_chips / step_chips) + _FILTER_HALF_LENGTH + 1
    time_chips = (np.arange(length) - start) * step_chips
    blocks = split_chunks(time_chips, _BLOCK_SAMPLES)
    samples = np.concatenate([_evaluate_waveform(device, layout, b, chip_rate_hz) for b in blocks])

    edges = start + np.r_[layout.start_chips, layout.end_chips] / step_chips
    nearest = np.ceil(edges).astype(np.intp)[:, None]
    half, oversampling = _FILTER_HALF_LENGTH, _FILTER_OVERSAMPLING
    outputs = np.arange(-half, half)
    inputs = np.arange(-2 * half * oversampling, 2 * half * oversampling) / oversampling
    lags = inputs[:, None] - outputs
    taps = np.sinc(lags) * np.i0(8 * np.sqrt((1 - (lags / half) ** 2).clip(0))) * (abs(lags) < half)
    fine_chips = ((nearest + inputs - start) * step_chips).ravel()
    fine = _evaluate_waveform(device, layout, fine_chips, chip_rate_hz).reshape(len(edges), -1)
    filtered = fine @ (taps / taps.sum(axis=0)).astype(np.complex64)
    indices = nearest + outputs
    samples[indices[indices >= 0]] = filtered[indices >= 0]
    return samples[::decimation]


def _evaluate_waveform(
    device: TransmitterImpairments, layout: PacketLayout, time_chips: Array, chip_rate_hz: float
) -> Array:
    segment = np.maximum(np.searchsorted(layout.start_chips, time_chips, side="right") - 1, 0)
    elapsed = time_chips - layout.start_chips[segment]
    initial, change = layout.frequency[segment], layout.slope[segment] * elapsed
    cycles = layout.phase_cycles[segment] + elapsed * (initial + change / 2)

    # Add the PLL's response to each recent step, latest first. Segment 0 starts with no step.
    settling = np.flatnonzero((elapsed < PLL_RESPONSE_CHIPS) & (segment > 0))
    source = segment[settling]
    while len(settling):
        response_rad = device.compute_step_response_rad(
            time_chips[settling] - layout.start_chips[source]
        )
        cycles[settling] -= layout.frequency_step[source] * response_rad / (2 * np.pi)
        source = source - 1
        is_recent = time_chips[settling] - layout.start_chips[source] < PLL_RESPONSE_CHIPS
        settling, source = settling[is_recent & (source > 0)], source[is_recent & (source > 0)]

    waveform = compute_phasor(cycles)
    frequency, time_s = initial + change, time_chips / chip_rate_hz
    device.apply_front_end(waveform, frequency.astype(np.float32), time_s.astype(np.float32))
    waveform[(time_chips < -LEAD_CHIPS) | (time_chips >= layout.end_chips)] = 0
    return waveform
