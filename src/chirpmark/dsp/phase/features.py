"""Phase and amplitude errors of bursts with fixed symbols, on a linear spline basis.

A transmitter's PLL responds to each frequency step with a phase error that is specific to it.
`bursts` are corrected, at one or two samples per chip, and `template` is their training mean.
"""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np
from scipy import fft, sparse

from chirpmark.core.arrays import Array
from chirpmark.core.types import Radio
from chirpmark.dsp.chirps import (
    compute_chirp_segments,
    compute_ideal_frequency,
    synthesize_ideal_burst,
)
from chirpmark.dsp.phase import nuisances
from chirpmark.dsp.phase.notch import compute_residuals

_GUARD_CHIPS = 3  # Delay correction is circular, which corrupts both ends.
_DOPPLER_HZ = 10.0
_CLOCK_ERROR = 20e-6
_RETIMING_CHIPS = 0.01
_CHI_SQUARE_MEDIAN = 0.455
_FADING_BLOCK_S = 4e-3
_MIN_FADING_BLOCK_CHIPS = 256
_EQUALIZER_REGULARIZATION = 0.02


def get_working_radio(radio: Radio) -> Radio:
    """Return `radio` at one or two samples per chip. A higher rate would add only noise."""
    return radio.at_samples_per_chip(2 if radio.samples_per_chip > 1.1 else 1)


class PhaseFeatureExtractor:
    """The feature basis of one working radio."""

    def __init__(self, radio: Radio) -> None:
        self.radio, self.rate = radio, round(radio.samples_per_chip)
        self.basis, self.step_responses = _build_feature_basis(radio)
        self.block_starts = _split_fading_blocks(radio)

    def estimate_template(self, bursts: Array) -> Array:
        """Return the mean of `bursts`, without the receiver's notch."""
        template = synthesize_ideal_burst(self.radio).astype(np.complex64)
        for _ in range(2):
            template += self._compute_residuals(bursts, template).mean(axis=0)
        return template

    def extract_features(self, bursts: Array, template: Array) -> tuple[Array, Array]:
        """Project each burst's error relative to `template` onto the basis.

        Parameters
        ----------
        bursts : complex64, shape (burst, sample)
        template : complex64, shape (sample,)

        Returns
        -------
        features : float64, shape (burst, 2 * basis function)
            Phase errors in radians, then relative amplitude errors.
        noise : float64, shape (burst,)
            The noise variance of a whitened feature. It is estimated from chip-to-chip amplitude
            differences, which phase noise doesn't affect.
        """
        residuals = self._compute_residuals(bursts, template)
        amplitude = (residuals * template.conj()).real
        differences = np.diff(sum(amplitude[:, k :: self.rate] for k in range(self.rate)))
        middle = differences.shape[1] // 2
        median_square = np.partition(differences**2, middle, axis=1)[:, middle].astype(float)
        noise = median_square / (_CHI_SQUARE_MEDIAN * 2 * self.rate)
        return self._project_errors(residuals, template), noise

    def compute_whitening(self) -> Array:
        """Return the matrix that maps features to coefficients of an orthonormal basis."""
        eigenvalues, axes = np.linalg.eigh((self.basis @ self.basis.T).toarray().astype(float))
        is_kept = eigenvalues > 1e-6 * eigenvalues[-1]
        return np.kron(np.eye(2), axes[:, is_kept] / np.sqrt(eigenvalues[is_kept]))

    def compute_nuisances(self, template: Array) -> Array:
        """Return the features of channel and receiver effects, each at its expected size."""
        spectrum, frequency = fft.fft(template), fft.fftfreq(len(template), 1 / self.rate)
        multipath = nuisances.compute_multipath_responses(frequency, self.radio.bandwidth_hz)
        time = np.linspace(-0.5, 0.5, len(template))
        doppler = 2 * np.pi * _DOPPLER_HZ * len(template) / self.radio.sample_rate_hz * time
        fading = [0.15 * doppler**k / math.factorial(k) * template for k in range(1, 4)]
        compression = nuisances.COMPRESSION * np.abs(template) ** 2 * template
        channel = np.vstack([template, fft.ifft(multipath * spectrum), fading, compression])
        slopes = nuisances.compute_filter_edge_responses(frequency)
        # The sample clock has the carrier's relative error. Some receivers retime between symbols.
        delay_derivative = fft.ifft(-2j * np.pi * frequency * spectrum)
        symbols = np.repeat(np.eye(len(self.radio.symbols)), self.radio.chips * self.rate, axis=1)
        clock_drift = _CLOCK_ERROR * len(template) / self.rate * time
        delays = np.vstack([np.ones_like(time), clock_drift, _RETIMING_CHIPS * symbols])
        receiver = [1j * time * template, delays * delay_derivative, fft.ifft(slopes * spectrum)]
        return self._project_errors(np.vstack([channel, 1j * channel, *receiver]), template)

    def compute_step_priors(self, template: Array) -> Array:
        """Return the features of generic PLL step responses, in which unseen devices differ."""
        return self._project_errors(1j * self.step_responses * template, template)

    def _compute_residuals(self, bursts: Array, template: Array) -> Array:
        if len(self.block_starts):
            bursts = _equalize_fading(bursts, template, self.block_starts)
        return compute_residuals(bursts, template, self.rate)

    def _project_errors(self, residuals: Array, template: Array) -> Array:
        errors = residuals * template.conj()
        return np.vstack([self.basis @ errors.imag.T, self.basis @ errors.real.T]).T.astype(float)


get_feature_extractor = lru_cache(maxsize=4)(PhaseFeatureExtractor)


def _split_fading_blocks(radio: Radio) -> Array:
    """Return the start indices of blocks without a frequency step; none for a short burst."""
    length, rate = radio.burst_samples, round(radio.samples_per_chip)
    size = max(round(_FADING_BLOCK_S * radio.sample_rate_hz), _MIN_FADING_BLOCK_CHIPS * rate)
    if length <= 5 * size:
        return np.empty(0, np.intp)
    edges = pairwise(np.unique((compute_chirp_segments(radio)[:, 0] * rate).clip(0, length)))
    starts = [np.linspace(lo, hi, math.ceil((hi - lo) / size), endpoint=False) for lo, hi in edges]
    return np.concatenate(starts).astype(np.intp)


def _equalize_fading(bursts: Array, template: Array, starts: Array) -> Array:
    """Divide out a complex gain that is linear in time within each block."""
    sizes = np.diff(starts, append=len(template))
    time = (np.arange(len(template)) - np.repeat(starts + (sizes - 1) / 2, sizes)).astype("f4")
    dechirped, power = bursts * template.conj(), np.abs(template) ** 2

    def fit_term(term: Array) -> Array:
        norm = np.add.reduceat(power * term**2, starts) + np.float32(1e-6)
        return np.repeat(np.add.reduceat(dechirped * term, starts, axis=1) / norm, sizes, 1) * term

    gain = fit_term(np.ones_like(time)) + fit_term(time)
    inverse = gain.conj() / (np.abs(gain) ** 2 + _EQUALIZER_REGULARIZATION)
    return np.asarray(template + (bursts - gain * template) * inverse)


def _build_feature_basis(radio: Radio) -> tuple[sparse.csr_array, Array]:
    """Return the (function, sample) basis, and generic (settling time, sample) step responses.

    All wraps share one response, on knots whose spacing grows as it settles. The PLL is nonlinear,
    so the steps between symbols have their own, by direction and size, as has the burst's start.
    Smooth functions of frequency and of time complete the basis.
    """
    rate, length = round(radio.samples_per_chip), radio.burst_samples
    time, duration = np.arange(length) / rate, length / rate
    knots = np.array([-8, -5, *np.arange(-3, 6, 1 / rate), 6, 7, 8, 10, 12, 15, 19, 25, 34])
    interior = np.flatnonzero((time >= _GUARD_CHIPS) & (time < duration - _GUARD_CHIPS))

    def build_linear_splines(indices: Array, values: Array, knots: Array) -> sparse.csr_array:
        position = np.interp(values, knots, np.arange(len(knots)))
        left = np.minimum(position.astype(np.intp), len(knots) - 2)
        weights = np.append(1 - position + left, position - left)
        coordinates = (np.append(left, left + 1), np.tile(indices, 2))
        return sparse.csr_array((weights, coordinates), shape=(len(knots), length))

    families = [sparse.csr_array((len(knots) - 2, length)) for _ in range(5)]
    step_responses = 0 * nuisances.compute_generic_step_responses(time)
    for start, _, _, step in compute_chirp_segments(radio):
        if _GUARD_CHIPS < start < duration:
            elapsed = time[interior] - start
            is_near = (elapsed > knots[0]) & (elapsed < knots[-1])
            splines = build_linear_splines(interior[is_near], elapsed[is_near], knots)[1:-1]
            up, down = max(step, 0), min(step, 0) * (step > -1)
            weights = (float(step == -1), up, up**2, down, down**2)
            families = [total + w * splines for total, w in zip(families, weights, strict=True)]
            responses = nuisances.compute_generic_step_responses(elapsed[is_near])
            step_responses[:, interior[is_near]] += step * responses
    frequency = compute_ideal_frequency(time[interior], np.array(radio.symbols), radio.sf)
    onset = interior[time[interior] < knots[-1]]
    families.append(build_linear_splines(onset, time[onset], knots)[1:-1])
    families.append(build_linear_splines(interior, frequency, np.linspace(-0.5, 0.5, 17)))
    families.append(build_linear_splines(interior, time[interior], np.linspace(0, duration, 5)))
    basis = sparse.vstack(families, format="csr").astype(np.float32)
    return basis[np.flatnonzero(abs(basis).sum(axis=1))], step_responses
