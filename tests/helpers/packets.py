"""An independent generator of simulated LoRa recordings. It shares no code with chirpmark."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PacketSpec:
    """One packet: up-chirps, two sync symbols, 2.25 down-chirps, then a payload.

    `start_sample` is where the first up-chirp begins, and may be fractional or negative. `ppm` is
    the error of the chip clock alone: the CFO is in `offset_hz`. `carrier_s` of unmodulated
    carrier come first. The amplitude rises with time constant `ramp_s`, and the frequency settles
    from `settle_hz` away with time constant `settle_s`. `payload` is a count of random symbols,
    or the symbols themselves.
    """

    start_sample: float
    sf: int = 7
    bandwidth_hz: float = 125e3
    offset_hz: float = 0.0
    snr_db: float = 20.0
    n_upchirps: int = 8
    sync_word: int = 0x12
    payload: int | tuple[int, ...] = 16
    inverted: bool = False
    ppm: float = 0.0
    carrier_s: float = 0.0
    ramp_s: float = 0.0
    settle_hz: float = 0.0
    settle_s: float = 2e-4
    phase_rad: float = 0.0

    @property
    def fine_sync(self):
        """The two symbols that SX126x chips send after the down-chirps at SF5 and SF6."""
        return (1, 1) if self.sf < 7 else ()

    def symbol_samples(self, sample_rate_hz):
        return 2**self.sf * sample_rate_hz / self.bandwidth_hz / (1 + self.ppm * 1e-6)

    def end_sample(self, sample_rate_hz):
        n_payload = self.payload if isinstance(self.payload, int) else len(self.payload)
        n_symbols = self.n_upchirps + 4.25 + len(self.fine_sync) + n_payload
        return self.start_sample + n_symbols * self.symbol_samples(sample_rate_hz)


def synthesize_waveform(spec, positions, sample_rate_hz):
    """Return the unit-amplitude baseband waveform at fractional sample `positions`, with no CFO."""
    chips = 2**spec.sf
    payload = spec.payload
    if isinstance(payload, int):
        rng = np.random.default_rng(abs(int(spec.start_sample)))
        payload = rng.integers(0, chips, payload)
    sync = [8 * (spec.sync_word >> 4) % chips, 8 * (spec.sync_word & 15) % chips]
    values = np.array([*[0] * spec.n_upchirps, *sync, 0, 0, 0, *spec.fine_sync, *payload]) / chips
    sign = np.ones(len(values))
    sign[spec.n_upchirps + 2 : spec.n_upchirps + 5] = -1
    lengths = np.ones(len(values))
    lengths[spec.n_upchirps + 4] = 0.25
    edges = np.concatenate([[0.0], np.cumsum(lengths)])

    def integrate_frequency(value, fraction):
        # The integral of a frequency of (value + fraction) mod 1 - 1/2 bandwidths.
        return chips * (
            fraction * (value - 0.5 + fraction / 2) - np.maximum(value + fraction - 1, 0)
        )

    edge_phases = np.concatenate([[0.0], np.cumsum(sign * integrate_frequency(values, lengths))])
    symbols = (positions - spec.start_sample) / spec.symbol_samples(sample_rate_hz)
    index = np.clip(np.searchsorted(edges, symbols, side="right") - 1, 0, len(values) - 1)
    phase = edge_phases[index] + sign[index] * integrate_frequency(
        values[index], symbols - edges[index]
    )
    phase[symbols < 0] = 0.0

    elapsed_s = (positions - spec.start_sample) / sample_rate_hz + spec.carrier_s
    amplitude = ((elapsed_s >= 0) & (symbols < edges[-1])).astype(float)
    elapsed_s = np.maximum(elapsed_s, 0.0)
    if spec.ramp_s:
        amplitude *= -np.expm1(-elapsed_s / spec.ramp_s)
    if spec.settle_hz:
        phase -= spec.settle_hz * spec.settle_s * np.exp(-elapsed_s / spec.settle_s)
    waveform = amplitude * np.exp(1j * (2 * np.pi * phase + spec.phase_rad))
    return waveform.conj() if spec.inverted else waveform


def synthesize_recording(packets, sample_rate_hz, n_samples=None, *, noise_rms=0.02, seed=0):
    """Return complex64 white noise of `noise_rms` plus the packets, each at its in-band SNR.

    Without `n_samples`, the recording ends 10 ms after the last packet.
    """
    if n_samples is None:
        n_samples = max(spec.end_sample(sample_rate_hz) for spec in packets) + sample_rate_hz / 100
    n_samples = int(n_samples)
    noise = np.random.default_rng(seed).standard_normal(2 * n_samples, dtype=np.float32)
    samples = noise.view(np.complex64) * np.float32(noise_rms / np.sqrt(2))
    for spec in packets:
        first = max(0, int(spec.start_sample - spec.carrier_s * sample_rate_hz))
        last = min(n_samples, int(spec.end_sample(sample_rate_hz)) + 1)
        positions = np.arange(first, last)
        power = noise_rms**2 * spec.bandwidth_hz / sample_rate_hz * 10 ** (spec.snr_db / 10)
        carrier = np.exp(2j * np.pi * spec.offset_hz / sample_rate_hz * positions)
        samples[positions] += (
            np.sqrt(power) * synthesize_waveform(spec, positions, sample_rate_hz) * carrier
        )
    return samples


def encode_samples(samples, sample_format):
    """Return interleaved I and Q in `sample_format`: cu8, cs8, cs16 or cf32. Full scale is 1."""
    iq = np.ascontiguousarray(samples, np.complex64).view(np.float32)
    if sample_format == "cf32":
        return iq
    dtype, scale, zero = _INTEGER_FORMATS[sample_format]
    limits = np.iinfo(dtype)
    return np.clip(np.rint(iq * scale + zero), limits.min, limits.max).astype(dtype)


def quantize_samples(samples, sample_format):
    """Return the samples after a round trip through `sample_format`."""
    _, scale, zero = _INTEGER_FORMATS.get(sample_format, (None, 1.0, 0.0))
    return ((encode_samples(samples, sample_format).astype(np.float32) - zero) / scale).view(
        np.complex64
    )


_INTEGER_FORMATS = {
    "cu8": (np.uint8, 127.5, 127.5),
    "cs8": (np.int8, 128.0, 0.0),
    "cs16": (np.int16, 32768.0, 0.0),
}


def generate_interference(sample_rate_hz, n_samples, *, noise_rms=0.02, seed=0):
    """Return noise, two tones, and bursts of FSK and on-off keying at 0 to 30 dB over the noise."""
    rng = np.random.default_rng(seed)
    samples = synthesize_recording([], sample_rate_hz, n_samples, noise_rms=noise_rms, seed=seed)

    def add_signal(first, frequency_hz, envelope=1.0):
        carrier_hz = rng.uniform(-0.4, 0.4) * sample_rate_hz
        phase_cycles = np.cumsum(carrier_hz + frequency_hz) / sample_rate_hz
        phase = (2 * np.pi * (phase_cycles - np.rint(phase_cycles))).astype(np.float32)
        waveform = (
            noise_rms * 10 ** rng.uniform(0, 1.5) * envelope * (np.cos(phase) + 1j * np.sin(phase))
        )
        samples[first : first + len(waveform)] += waveform[: len(samples) - first]

    for _ in range(2):
        add_signal(0, np.zeros(len(samples)))
    for first in rng.integers(0, len(samples), int(10 * len(samples) / sample_rate_hz) + 1):
        baud = rng.choice([4800, 9600, 15625, 38400, 50e3, 100e3])
        bits = np.concatenate([np.arange(rng.integers(32, 600)) % 2, rng.integers(0, 2, 400)])
        bits = bits[
            (np.arange(int(len(bits) * sample_rate_hz / baud)) * baud // sample_rate_hz).astype(int)
        ]
        if rng.random() < 0.8:
            add_signal(first, (2 * bits - 1) * rng.choice([baud / 4, baud / 2, 25e3, 50e3]))
        else:
            add_signal(first, np.zeros(len(bits)), bits)
    return samples
