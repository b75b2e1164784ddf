"""Simulated LoRa transmitters, with hardware impairments sized after real recordings."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from chirpmark.core.arrays import Array
from chirpmark.core.types import Radio
from chirpmark.dsp.channel import add_indoor_multipath, add_noise, compute_phasor, rotate_rows
from chirpmark.dsp.chirps import compute_ideal_frequency, compute_ideal_phase_cycles

CARRIER_HZ = 868.1e6
COLD_PLL_EXCESS = 0.05
"""Relative increase of the PLL's phase error at power-on."""
PLL_RESPONSE_CHIPS = 32
_WARM_UP_BURSTS = 150
_PLL_SAMPLES_PER_CHIP = 16
_MARGIN_CHIPS = 16
_RENDER_SAMPLES_PER_CHIP = 64


@dataclass(frozen=True)
class TransmitterImpairments:
    """The hardware impairments of one transmitter.

    Attributes
    ----------
    cfo_hz, warm_up_hz : float
        Carrier frequency offset (CFO) at `CARRIER_HZ` when warm, and its excess at power-on.
    loop_rad, loop_decay_chips, loop_period_chips : float
        Amplitude, time constant and period of the phase-locked loop's (PLL's) step response.
    turn_on_dip, turn_on_s : float
        Relative amplitude deficit at the start of a packet, and its time constant.
    ripple, ripple_cycles, ripple_phase_rad : float
        Relative amplitude, cycles per bandwidth and phase of the passband gain ripple.
    iq_image : complex
        IQ imbalance, as the gain of the conjugate signal.
    """

    cfo_hz: float
    warm_up_hz: float
    loop_rad: float
    loop_decay_chips: float
    loop_period_chips: float
    turn_on_dip: float
    turn_on_s: float
    ripple: float
    ripple_cycles: float
    ripple_phase_rad: float
    iq_image: complex

    def compute_step_response_rad(self, time_chips: Array) -> Array:
        """Return the PLL's phase error after a downward frequency step of one bandwidth."""
        envelope_rad = self.loop_rad * np.exp(-time_chips / self.loop_decay_chips)
        return np.asarray(envelope_rad * np.sin(2 * np.pi * time_chips / self.loop_period_chips))

    def apply_front_end(self, waveform: Array, frequency: Array, time_s: Array) -> None:
        """Apply gain ripple, the turn-on transient and IQ imbalance to `waveform` in place.

        `frequency` is the instantaneous frequency in cycles per chip.
        """
        ripple_rad = 2 * np.pi * self.ripple_cycles * (frequency + 0.5) + self.ripple_phase_rad
        waveform *= 1 + self.ripple * np.cos(ripple_rad)
        waveform *= 1 - self.turn_on_dip * np.exp(-time_s.clip(0) / self.turn_on_s)
        waveform += np.complex64(self.iq_image) * waveform.conj()


def draw_impairments(rng: np.random.Generator) -> TransmitterImpairments:
    """Draw one board of a common model. As on real boards, the PLL step response varies most."""
    return TransmitterImpairments(
        cfo_hz=float(np.clip(rng.normal(0, 14), -42, 42)) * 1e-6 * CARRIER_HZ,
        warm_up_hz=rng.uniform(10, 50),
        loop_rad=rng.uniform(0.05, 0.35),
        loop_decay_chips=rng.uniform(1, 4),
        loop_period_chips=rng.uniform(3, 12),
        turn_on_dip=0.1 * rng.lognormal(0, 0.05),
        turn_on_s=2.2e-3 * rng.lognormal(0, 0.05),
        ripple=0.01 * rng.lognormal(0, 0.1),
        ripple_cycles=2.0 * rng.lognormal(0, 0.02),
        ripple_phase_rad=rng.normal(0, 0.1),
        iq_image=complex(*rng.normal(0, 0.001, 2)),
    )


def synthesize_transmission(
    device: TransmitterImpairments, radio: Radio, delay_samples: Array, warm_up_remaining: Array
) -> Array:
    """Synthesize band-limited bursts of `device`, without CFO or noise.

    Parameters
    ----------
    device : TransmitterImpairments
    radio : Radio
    delay_samples : float ndarray, shape (burst,)
        Up to a few chips, of either sign.
    warm_up_remaining : float ndarray, shape (burst,)
        1 at power-on, 0 at thermal equilibrium.

    Returns
    -------
    complex64 ndarray, shape (burst, radio.burst_samples)
    """
    # Below two samples per chip, a real anti-aliasing filter lets the band edges alias.
    step = math.ceil(2 / radio.samples_per_chip)
    warm, cold = _compute_spectra(device, radio.at_samples_per_chip(step * radio.samples_per_chip))
    spectra = warm_up_remaining.astype(np.float32)[:, None] * (cold - warm)
    spectra += warm
    rotate_rows(spectra, -step * delay_samples, fft.fftfreq(len(warm)))
    bursts = fft.ifft(spectra, overwrite_x=True)[:, ::step]
    return np.ascontiguousarray(bursts[:, : radio.burst_samples])


@lru_cache(maxsize=4)
def _compute_spectra(device: TransmitterImpairments, radio: Radio) -> Array:
    """Return the spectra of the warm and the cold burst, after an ideal anti-aliasing filter.

    Without the filter, the aliasing of each frequency step exceeds the differences between devices.
    """
    margin = round(_MARGIN_CHIPS * radio.samples_per_chip)
    length = fft.next_fast_len(radio.burst_samples + 2 * margin)
    oversampling = math.ceil(_RENDER_SAMPLES_PER_CHIP / radio.samples_per_chip)
    time_samples = np.arange(length * oversampling) / oversampling
    # The DFT is circular, so negative times are stored at the end.
    time_samples[time_samples >= length - margin] -= length
    time_chips, symbols = time_samples / radio.samples_per_chip, np.array(radio.symbols)

    error_rad = np.interp(time_chips, *_compute_pll_error(device, radio))
    error_cycles = np.outer([1, 1 + COLD_PLL_EXCESS], error_rad) / (2 * np.pi)
    ideal_cycles = compute_ideal_phase_cycles(time_chips, symbols, radio.sf)
    bursts = compute_phasor(ideal_cycles + error_cycles)
    frequency = compute_ideal_frequency(time_chips, symbols, radio.sf)
    device.apply_front_end(bursts, frequency, time_samples / radio.sample_rate_hz)
    passband = np.rint(fft.fftfreq(length, 1 / length)).astype(np.intp)
    return np.asarray(fft.fft(bursts)[:, passband] / np.float32(oversampling))


def simulate_bursts(
    device: TransmitterImpairments,
    radio: Radio,
    indices: Array,
    *,
    snr_db: float,
    rng: np.random.Generator,
    drift_hz: float = 0.0,
    multipath: bool = False,
) -> Array:
    """Simulate received bursts, with CFO, AWGN, and a random delay, phase and gain.

    Parameters
    ----------
    device : TransmitterImpairments
    radio : Radio
    indices : int ndarray, shape (burst,)
        Packet counts since power-on, which determine the warm-up state.
    snr_db : float
        In-band SNR.
    rng : numpy.random.Generator
    drift_hz : float, default=0
        Added to the device's CFO.
    multipath : bool, default=False
        Apply `add_indoor_multipath`.

    Returns
    -------
    complex64 ndarray, shape (burst, radio.burst_samples)
    """
    count = len(indices)
    warm_up = np.exp(-indices / _WARM_UP_BURSTS)
    delay_samples = rng.uniform(-0.5, 0.5, count) * radio.samples_per_chip
    bursts = synthesize_transmission(device, radio, delay_samples, warm_up)

    cfo_hz = device.cfo_hz + drift_hz + device.warm_up_hz * warm_up + rng.normal(0, 1, count)
    time_s = np.arange(radio.burst_samples) / radio.sample_rate_hz
    rotate_rows(bursts, cfo_hz, time_s, rng.uniform(0, 1, count))
    if multipath:
        bursts = add_indoor_multipath(bursts, sample_rate_hz=radio.sample_rate_hz, rng=rng)
    bursts *= (10 ** (rng.uniform(-3, 3, (count, 1)) / 20)).astype(np.float32)
    return add_noise(bursts, snr_db, samples_per_chip=radio.samples_per_chip, rng=rng)


def _compute_pll_error(device: TransmitterImpairments, radio: Radio) -> tuple[Array, Array]:
    """Return times in chips, and the sum in radians of the responses to all frequency steps."""
    chips, density = radio.chips, _PLL_SAMPLES_PER_CHIP
    response = device.compute_step_response_rad(np.arange(PLL_RESPONSE_CHIPS * density) / density)
    error_rad = np.zeros(len(radio.symbols) * chips * density + len(response))
    # An unmodulated carrier at the band center precedes the burst.
    symbols = np.array(radio.symbols)
    steps = np.diff(symbols, prepend=chips // 2) / chips
    for index, (symbol, step) in enumerate(zip(symbols, steps, strict=True)):
        error_rad[index * chips * density :][: len(response)] -= step * response
        error_rad[((index + 1) * chips - symbol) * density :][: len(response)] += response
    return np.arange(len(error_rad)) / density, error_rad
