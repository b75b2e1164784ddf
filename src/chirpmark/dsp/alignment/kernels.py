"""Numba kernels of alignment. Times are in chips, and frequencies in cycles per chip.

Shared parameters:

- `segments`: the table from `compute_chirp_segments`; `chips`: chips per symbol; `rate`: samples
  per chip.
- `estimate`: the array (CFO, delay).
- `iq`, `dechirped`: a planar burst, float32 of shape (2, sample), so that loops vectorize.
"""

import math

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.jit import kernel, subkernel

MAX_DELAY_CHIPS = 6
_DELAY_PRIOR_NATS_PER_CHIP = 2.0  # Breaks ties between delays that the samples can't resolve.
_MAX_NEWTON_STEPS = 8
_FINAL_STEP_RAD = 5e-4  # Convergence is nearly quadratic, so the next step would be negligible.
_RAMP = np.arange(-256, 256, dtype=np.float32)


@subkernel
def _compute_conjugate_phasor(cycles: float) -> tuple[np.float32, np.float32]:
    """Return exp(-2 pi j cycles) from half-angle polynomials: libm calls would not vectorize."""
    f = np.float32
    x = f(cycles - np.rint(cycles)) * f(math.pi)
    x2 = x * x
    sin = f(1 / 120) + x2 * (f(-1 / 5040) + x2 * (f(1 / 362880) + x2 * f(-2.47e-8)))
    sin = x * (f(1) + x2 * (f(-1 / 6) + x2 * sin))
    cos = f(-1 / 720) + x2 * (f(1 / 40320) + x2 * (f(-1 / 3628800) + x2 * f(2.06e-9)))
    cos = f(1) + x2 * (f(-0.5) + x2 * (f(1 / 24) + x2 * cos))
    return cos * cos - sin * sin, f(-2) * sin * cos


@kernel
def derotate_rows(rows: Array, start_cycles: Array, step_cycles: Array, first_index: int) -> None:
    """Multiply complex64 rows by exp(-2 pi j (start + step n)) in place, n from `first_index`."""
    for k in range(len(rows)):
        values, step = rows[k].view(np.float32), step_cycles[k]
        start = start_cycles[k] + first_index * step
        for n in range(rows.shape[1]):
            cos, sin = _compute_conjugate_phasor(start + step * n)
            re, im = values[2 * n], values[2 * n + 1]
            values[2 * n], values[2 * n + 1] = re * cos - im * sin, re * sin + im * cos


@subkernel
def _compute_power(interleaved: Array) -> float:
    total = 0.0
    for n in range(len(interleaved)):
        total += np.float64(interleaved[n]) * np.float64(interleaved[n])
    return 2 * total / len(interleaved)


@kernel
def normalize_rows(rows: Array) -> None:
    """Scale complex64 rows to unit RMS, in place."""
    for k in range(len(rows)):
        values = rows[k].view(np.float32)
        scale = 1 / math.sqrt(_compute_power(values) + 1e-200)
        for n in range(len(values)):
            values[n] *= scale


@subkernel
def deinterleave_iq(interleaved: Array, iq: Array) -> float:
    """Write `interleaved` to `iq` at unit power, and return its original power."""
    power = _compute_power(interleaved)
    scale = 1 / math.sqrt(power)
    re, im = iq[0], iq[1]
    for n in range(len(re)):
        re[n], im[n] = interleaved[2 * n] * scale, interleaved[2 * n + 1] * scale
    return power


@subkernel
def _get_index(time_chips: float, rate: float, length: int) -> int:
    """Return the index of the first sample at or after `time_chips`, within [0, length]."""
    return min(max(math.ceil(time_chips * rate), 0), length)


@subkernel
def dechirp_range(
    iq: Array,
    segment: Array,
    chips: int,
    rate: float,
    estimate: Array,
    lo: int,
    hi: int,
    out: Array,
) -> None:
    """Dechirp samples [lo, hi) with one segment, extrapolated beyond its ends."""
    elapsed = lo / rate - estimate[1] - segment[0]
    a = segment[1] + elapsed * (segment[2] + elapsed / (2 * chips)) + estimate[0] * lo / rate
    b = (segment[2] + elapsed / chips + estimate[0]) / rate
    c = 1 / (2 * chips * rate * rate)
    re, im, out_re, out_im = iq[0, lo:hi], iq[1, lo:hi], out[0, lo:hi], out[1, lo:hi]
    for n in range(len(re)):
        cos, sin = _compute_conjugate_phasor(a + n * (b + n * c))
        i, q = re[n], im[n]
        out_re[n], out_im[n] = i * cos - q * sin, i * sin + q * cos


@subkernel
def _sum_range(iq: Array, lo: int, hi: int) -> complex:
    re, im = iq[0, lo:hi], iq[1, lo:hi]
    i = q = np.float32(0)
    for n in range(len(re)):
        i += re[n]
        q += im[n]
    return complex(i, q)


@subkernel
def _compute_moments(values: Array) -> tuple[float, float, float]:
    """Return the sums of values[n] times 1, n and n^2, from float32 sums over short blocks."""
    m0 = m1 = m2 = 0.0
    for start in range(0, len(values), len(_RAMP)):
        block = values[start : start + len(_RAMP)]
        s0 = s1 = s2 = np.float32(0)
        for n in range(len(block)):
            s0 += block[n]
            s1 += block[n] * _RAMP[n]
            s2 += block[n] * _RAMP[n] * _RAMP[n]
        center = start + len(_RAMP) / 2
        m0 += float(s0)
        m1 += float(s1 + center * s0)
        m2 += float(s2 + center * (2 * s1 + center * s0))
    return m0, m1, m2


@subkernel
def dechirp_burst(
    iq: Array, segments: Array, chips: int, rate: float, estimate: Array, dechirped: Array
) -> None:
    """Divide `iq` by the ideal waveform at the CFO and delay of `estimate`."""
    for k in range(len(segments) - 1):
        lo = _get_index(segments[k, 0] + estimate[1], rate, iq.shape[1])
        hi = _get_index(segments[k + 1, 0] + estimate[1], rate, iq.shape[1])
        dechirp_range(iq, segments[k], chips, rate, estimate, lo, hi, dechirped)


@subkernel
def find_peak_bin(spectra: Array, max_bin: float) -> int:
    """Return the signed center of the three adjacent bins with the most power over all rows.

    Only bins within `max_bin` of 0 are considered.
    """
    size = spectra.shape[1]
    power = np.zeros(size, np.float32)
    for row in spectra:
        for k in range(size):
            power[k] += row[k].real * row[k].real + row[k].imag * row[k].imag
    best_score, peak = -1.0, 0
    for k in range(size):
        score = power[k - 2] + 1.5 * power[k - 1] + power[k]
        if score > best_score and min(k, size - k) <= max_bin:
            best_score, peak = score, k - 1
    return peak if peak < size // 2 else peak - size


@subkernel
def _accumulate_product(total: Array, i: np.float32, q: np.float32, cos: Array, sin: Array) -> None:
    """Add (i + j q) (cos + j sin) to the planar array `total`."""
    re, im = total[0], total[1]
    for n in range(len(re)):
        re[n] += i * cos[n] - q * sin[n]
        im[n] += i * sin[n] + q * cos[n]


@subkernel
def search_grid(
    dechirped: Array, blocks: Array, tone_phasors: Array, delay_phasors: Array
) -> tuple[int, int]:
    """Return the (tone, delay) indices that maximize the coherent sum of the blocks.

    A delay rotates each segment by its own angle and shifts the tone, so the search is joint.
    """
    tone_count = tone_phasors.shape[2]
    sums = np.zeros((delay_phasors.shape[1], 2, tone_count), np.float32)
    for b in range(len(blocks)):
        block_sum = _sum_range(dechirped, blocks[b, 0], blocks[b, 1])
        i, q = np.float32(block_sum.real), np.float32(block_sum.imag)
        _accumulate_product(sums[blocks[b, 2]], i, q, tone_phasors[0, b], tone_phasors[1, b])
    best_power, best_indices = np.float32(-1), (0, 0)
    total = np.empty((2, tone_count), np.float32)
    for d in range(len(delay_phasors)):
        total[:] = 0
        for k, phasor in enumerate(delay_phasors[d]):
            _accumulate_product(total, phasor.real, phasor.imag, sums[k, 0], sums[k, 1])
        for t in range(tone_count):
            power = total[0, t] * total[0, t] + total[1, t] * total[1, t]
            if power > best_power:
                best_power, best_indices = power, (t, d)
    return best_indices


@subkernel
def refine_estimate(
    iq: Array, segments: Array, chips: int, rate: float, estimate: Array, dechirped: Array
) -> bool:
    """Maximize the coherent sum over `estimate` by Newton's method, and update `dechirped`.

    Returns false if the iteration limit was reached.
    """
    length, max_delay = iq.shape[1], MAX_DELAY_CHIPS + 1.0
    step_rad = 1.0
    for _ in range(_MAX_NEWTON_STEPS):
        dechirp_burst(iq, segments, chips, rate, estimate, dechirped)
        # Sums of the samples times 1, time t, frequency f, and their products.
        s = st = sf = stt = stf = sff = 0j
        for k in range(len(segments) - 1):
            lo = _get_index(segments[k, 0] + estimate[1], rate, length)
            hi = _get_index(segments[k + 1, 0] + estimate[1], rate, length)
            re, im = _compute_moments(dechirped[0, lo:hi]), _compute_moments(dechirped[1, lo:hi])
            m0, m1, m2 = complex(re[0], im[0]), complex(re[1], im[1]), complex(re[2], im[2])
            t, dt, df = lo / length - 0.5, 1 / length, 1 / (rate * chips)
            f = segments[k, 2] + (lo / rate - estimate[1] - segments[k, 0]) / chips
            s += m0
            st += t * m0 + dt * m1
            sf += f * m0 + df * m1
            stt += t * t * m0 + 2 * t * dt * m1 + dt * dt * m2
            stf += t * f * m0 + (t * df + f * dt) * m1 + dt * df * m2
            sff += f * f * m0 + 2 * f * df * m1 + df * df * m2
        inverse = s.conjugate() / (s.real**2 + s.imag**2 + 1e-30)
        mean_t, mean_f = st * inverse, sf * inverse
        var_t = (stt * inverse - mean_t * mean_t.conjugate()).real
        cov_tf = (stf * inverse - mean_t * mean_f.conjugate()).real
        var_f = (sff * inverse - mean_f * mean_f.conjugate()).real
        determinant = var_t * var_f - cov_tf * cov_tf
        if var_t <= 0 or determinant <= 1e-6:
            return True
        cfo_step = (var_f * mean_t.imag - cov_tf * mean_f.imag) / determinant
        delay_step = (var_t * mean_f.imag - cov_tf * mean_t.imag) / determinant
        step_rad = max(abs(cfo_step), abs(delay_step))
        if step_rad < 2e-5:
            return True
        scale = 1 / (math.tau * max(1.0, step_rad))
        estimate[0] += cfo_step * scale * rate / length
        estimate[1] = min(max(estimate[1] - delay_step * scale, -max_delay), max_delay)
        if step_rad < _FINAL_STEP_RAD:
            break
    dechirp_burst(iq, segments, chips, rate, estimate, dechirped)
    return step_rad < _FINAL_STEP_RAD


@subkernel
def find_chip_shift(
    iq: Array,
    segments: Array,
    chips: int,
    rate: float,
    estimate: Array,
    dechirped: Array,
    scratch: Array,
) -> int:
    """Return the integer chips to add to the delay, each with one bin of CFO.

    Such a shift leaves the dechirped tone unchanged. In a preamble, only the samples that it moves
    across a frequency step separate the candidates, so only those are recomputed in `scratch`.
    """
    length, delay = iq.shape[1], estimate[1]
    min_shift = min(0, math.ceil(-MAX_DELAY_CHIPS - 0.5 - delay))
    count = max(0, math.floor(MAX_DELAY_CHIPS + 0.5 - delay)) - min_shift + 1
    sums = np.zeros((len(segments) - 1, count), np.complex128)
    for k in range(len(sums)):
        lo = _get_index(segments[k, 0] + delay, rate, length)
        sums[k] = _sum_range(dechirped, lo, _get_index(segments[k + 1, 0] + delay, rate, length))
    totals = np.zeros(count, np.complex128)
    for k in range(len(sums)):
        for side in range(2):
            edge = segments[k + side, 0] + delay
            lo = _get_index(edge + min_shift, rate, length)
            index = _get_index(edge, rate, length)
            hi = _get_index(edge + min_shift + count - 1, rate, length)
            dechirp_range(iq, segments[k], chips, rate, estimate, lo, hi, scratch)
            for m in range(count):
                shifted = _get_index(edge + min_shift + m, rate, length)
                added = _sum_range(scratch, index, shifted)
                sums[k, m] += (2 * side - 1) * (added - _sum_range(scratch, shifted, index))
        for m in range(count):
            cycles_per_chip = segments[k, 2] - segments[k, 0] / chips
            cos, sin = _compute_conjugate_phasor(-(min_shift + m) * cycles_per_chip)
            totals[m] += sums[k, m] * complex(cos, sin)
    noise_power = max(1 - abs(totals[-min_shift] / length) ** 2, 1e-2)
    shifts = min_shift + np.arange(count)
    log_likelihood = np.abs(totals) ** 2 / (length * noise_power)
    return shifts[np.argmax(log_likelihood - _DELAY_PRIOR_NATS_PER_CHIP * np.abs(delay + shifts))]


@subkernel
def measure_symbols(
    dechirped: Array, rate: float, symbol_means: Array, symbol_powers: Array
) -> tuple[float, float]:
    """Fill in each symbol's mean and power, and return the in-band noise power.

    Noise is estimated from the differences of four-chip blocks, which pass only frequencies near
    the chirp's own, and reject slow fading. The first result excludes the largest differences,
    which come from frequency steps and tones. The second includes them.
    """
    length, symbol_count = dechirped.shape[1], len(symbol_means)
    for k in range(symbol_count):
        lo, hi = k * length // symbol_count, (k + 1) * length // symbol_count
        symbol_means[k] = _sum_range(dechirped, lo, hi) / (hi - lo)
        re, im = dechirped[0, lo:hi], dechirped[1, lo:hi]
        symbol_powers[k] = (_compute_power(re) + _compute_power(im)) / 2
    size = round(4 * rate)
    squares = np.empty(length // size - 1)
    previous = _sum_range(dechirped, 0, size)
    for k in range(len(squares)):
        current = _sum_range(dechirped, (k + 1) * size, (k + 2) * size)
        squares[k] = (current - previous).real ** 2 + (current - previous).imag ** 2
        previous = current
    trimmed_mean = 1e30
    for _ in range(4):
        # 0.966 is the mean of a unit exponential variable, truncated at 5.
        trimmed_mean = squares[squares <= 5 * trimmed_mean].mean() / 0.966
    return trimmed_mean / (2 * size * rate), squares.sum() / (len(squares) * 2 * size * rate)
