"""Coherent verification of the line search's triggers.

Each of a trigger's `WINDOW_COUNT` symbols is dechirped, decimated by a second-order CIC filter,
and transformed over the few bins that the spectrogram's resolution leaves open. A preamble has a
tone of constant frequency and power in most of them.
"""

from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.line_search import WINDOW_COUNT
from chirpmark.dsp.detect.sample_buffer import compute_block_moments
from chirpmark.dsp.jit import kernel, subkernel
from chirpmark.dsp.simd.vectors import LANES, load, maximum, minimum, splat, store, sum_lanes

# On the sum of the symbols' peak SINRs, each capped.
_SINR_CAP = 15.0
_MIN_TOTAL_SINR = 42.0
_MIN_POWER_RATIO = 0.25
_MIN_QUARTER_RATIO = 0.33
_DC_SAMPLES = 2048


@kernel
def verify_triggers(
    iq: Array, origin: int, triggers: Array, chirps: Array, frame_size: int
) -> Array:
    """Return each trigger's summed tone power, or 0 if it is rejected, and refine its carrier.

    Parameters
    ----------
    iq : float32, shape (2 * sample,)
        Interleaved samples, from stream index `origin` on.
    triggers : float64, shape (trigger, 3)
        From `LineSearch.find_triggers`. The last column is updated in place.
    chirps : float64, shape (hypothesis, 2)
        Symbol length in samples, and slope in cycles per sample squared.
    frame_size : int
        The spectrogram's frame length, which sets the frequency uncertainty.
    """
    strengths = np.zeros(len(triggers))
    for row in range(len(triggers)):
        period, slope = chirps[int(triggers[row, 0]), 0], chirps[int(triggers[row, 0]), 1]
        first = triggers[row, 1] - WINDOW_COUNT * period
        radius_bins = 1.5 * period / frame_size + 1
        block_count = int(min(max(32, 3 * radius_bins), period / 2))
        nodes = _dechirp_symbols(iq, origin, first, period, triggers[row, 2], slope, block_count)
        frequency_count = LANES * int(np.ceil(4 * radius_bins / LANES))
        powers, energies = _compute_spectra(nodes, first, period, slope, frequency_count)
        strength, tone_bins = _score_tone(powers, energies, block_count)
        if strength > 0 and _spans_symbol(nodes, tone_bins):
            strengths[row] = strength
            triggers[row, 2] += tone_bins / period
    return strengths


@subkernel
def _compute_phasor(cycles: Any) -> tuple[Any, Any]:
    """Cosine and sine to 2e-4, by polynomials in the half angle, which LLVM can vectorize."""
    f32 = np.float32
    x = f32(cycles - np.rint(cycles)) * f32(np.pi)
    square = x * x
    sin = x * (f32(0.9996949) + square * (f32(-0.1656700) + square * f32(0.0075134)))
    cos = f32(0.9999933) + square * (
        f32(-0.4999124) + square * (f32(0.0414877) - square * f32(0.0012712))
    )
    return cos * cos - sin * sin, f32(2) * sin * cos


@subkernel
def _dechirp_symbols(
    iq: Array,
    origin: int,
    first: float,
    period: float,
    carrier: float,
    slope: float,
    block_count: int,
) -> Array:
    """Return each dechirped symbol at `block_count` + 1 nodes, filtered by a triangular kernel."""
    size, spacing = int(period), period / block_count
    # Dot products of interleaved IQ with these rows give the real and the imaginary part.
    to_real, to_imag = np.empty(2 * size, np.float32), np.empty(2 * size, np.float32)
    for i in range(size):
        time = np.int32(i) - period / 2
        cos, sin = _compute_phasor(time * (carrier + slope / 2 * time))
        to_real[2 * i], to_real[2 * i + 1], to_imag[2 * i], to_imag[2 * i + 1] = cos, sin, -sin, cos

    # Dechirping would spread a DC offset over the whole channel.
    first_index = int(np.floor(first)) - origin
    dc_begin = min(max(first_index, 0), len(iq) // 2 - 1)
    dc_count = min(
        _DC_SAMPLES, first_index + WINDOW_COUNT * size - dc_begin, len(iq) // 2 - dc_begin
    )
    mean = compute_block_moments(iq, np.uint64(2 * dc_begin), max(dc_count, 1))[0]
    dc, lane_times = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for lane in range(LANES):
        dc[lane], lane_times[lane] = mean.imag if lane % 2 else mean.real, lane // 2 / spacing

    width = LANES * min(int(4 * spacing / LANES) + 1, 2 * size // LANES)
    weighted = np.empty(2 * width, np.float32)
    nodes = np.zeros((WINDOW_COUNT, block_count + 1), np.complex64)
    for node in range(block_count + 1):
        low = min(2 * max(int((node - 1) * spacing) + 1, 0), 2 * size - width)
        for j in range(0, width, LANES):
            distance = load(lane_times, 0) + ((low + j) // 2 / spacing - node)
            weight = maximum(minimum(1.0 - distance, 1.0 + distance), 0.0)
            store(weighted, j, weight * load(to_real, low + j))
            store(weighted, width + j, weight * load(to_imag, low + j))
        for symbol in range(WINDOW_COUNT):
            start = 2 * (int(np.rint(first + symbol * period)) - origin)
            if start < 0 or start + 2 * size > len(iq):
                continue
            real = imag = splat(np.float32(0))
            for j in range(0, width, LANES):
                values = load(iq, start + low + j) - load(dc, 0)
                real = real + values * load(weighted, j)
                imag = imag + values * load(weighted, width + j)
            nodes[symbol, node] = complex(sum_lanes(real), sum_lanes(imag))
    return nodes


@subkernel
def _compute_spectra(
    nodes: Array, first: float, period: float, slope: float, count: int
) -> tuple[Array, Array]:
    """Return each symbol's power at `count` half-bin steps around 0 Hz, and its total energy."""
    block_count = nodes.shape[1] - 1
    powers, energies = np.empty((WINDOW_COUNT, count), np.float32), np.zeros(WINDOW_COUNT)
    cos, sin = np.empty(count, np.float32), np.empty(count, np.float32)
    for symbol in range(WINDOW_COUNT):
        start = first + symbol * period
        # Rounding the start to a sample shifted the tone.
        lowest_bins = (np.rint(start) - start) * slope * period - count / 4
        for i in range(count):
            cos[i], sin[i] = _compute_phasor((lowest_bins + np.int32(i) / 2) / block_count)
        for k in range(block_count + 1):
            energies[symbol] += nodes[symbol, k].real ** 2 + nodes[symbol, k].imag ** 2
        # Horner's rule evaluates the DFT at `LANES` frequencies at once.
        for i in range(0, count, LANES):
            c, s = load(cos, i), load(sin, i)
            real = imag = splat(np.float32(0))
            for k in range(block_count + 1):
                node = nodes[symbol, k]
                real, imag = real * c + node.real - imag * s, imag * c + node.imag + real * s
            store(powers, symbol * count + i, real * real + imag * imag)
    return powers, energies


@subkernel
def _score_tone(powers: Array, energies: Array, block_count: int) -> tuple[float, float]:
    """Return the best tone's summed power, or 0 if it is not a preamble's, and its bin."""
    count, weights = powers.shape[1], np.empty(WINDOW_COUNT)
    for symbol in range(WINDOW_COUNT):
        weights[symbol] = 1 / (energies[symbol] + 1e-37)
    best, best_score, noise_gain = 0, -1.0, 1.0
    for i in range(count):
        score = 0.0
        for symbol in range(WINDOW_COUNT):
            score += powers[symbol, i] * weights[symbol]
        # The CIC filter correlates adjacent nodes by 1/4, which colors the noise.
        gain = 1 + 0.5 * _compute_phasor((i - count / 2) / (2 * block_count))[0]
        if score / gain > best_score:
            best, best_score, noise_gain = i, score / gain, gain

    total_sinr = total_power = largest = second_largest = 0.0
    for symbol in range(WINDOW_COUNT):
        power = np.float64(powers[symbol, best])
        noise = max(energies[symbol] - power / block_count, 1e-3 * energies[symbol] + 1e-37)
        total_sinr += min(power / (noise * noise_gain), _SINR_CAP)
        total_power += power
        largest, second_largest = max(largest, power), max(second_largest, min(largest, power))
    # A chirp of twice the bandwidth has its tone only in alternate symbols.
    tone_count = run_length = longest_run = 0
    for symbol in range(WINDOW_COUNT):
        has_tone = powers[symbol, best] > _MIN_POWER_RATIO * second_largest
        tone_count += has_tone
        run_length = run_length + 1 if has_tone else 0
        longest_run = max(longest_run, run_length)
    is_preamble = total_sinr > _MIN_TOTAL_SINR and (tone_count > 4 or longest_run == 4)
    return total_power if is_preamble else 0.0, (best - count / 2) / 2


@subkernel
def _spans_symbol(nodes: Array, tone_bins: float) -> bool:
    """Return whether the tone fills three quarters of the symbols.

    A chirp of the same slope and half the bandwidth, such as SF7 seen as SF9, fills only two.
    """
    block_count, powers = nodes.shape[1] - 1, np.zeros(4)
    for symbol in range(WINDOW_COUNT):
        for quarter in range(4):
            total = 0j
            for k in range(block_count // 4):
                cos, sin = _compute_phasor(tone_bins * k / block_count)
                total += nodes[symbol, 1 + quarter * block_count // 4 + k] * complex(cos, -sin)
            powers[quarter] += total.real**2 + total.imag**2
    weak_count = 0
    for quarter in range(4):
        weak_count += powers[quarter] < _MIN_QUARTER_RATIO * powers.max()
    return weak_count < 2
