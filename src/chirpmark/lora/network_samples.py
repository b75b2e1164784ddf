"""The samples that a receiver records from a simulated network."""

import math
from collections.abc import Iterator

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.threads import parallel_map
from chirpmark.core.validation import require_number
from chirpmark.dsp.alignment.kernels import derotate_rows
from chirpmark.lora.generator import LEAD_CHIPS, synthesize_packet
from chirpmark.lora.network import SimulatedNetwork, Transmission, iter_transmissions

_CHUNK_SAMPLES = 1 << 18
_MAX_NOISE_RMS = 0.05
# Three simultaneous packets of this amplitude do not clip.
_MAX_AMPLITUDE = 0.3


def simulate_network(network: SimulatedNetwork, sample_rate_hz: float = 2.4e6) -> Iterator[Array]:
    """Yield a simulated recording of `network`, centered on `network.center_hz`.

    Parameters
    ----------
    network : SimulatedNetwork
    sample_rate_hz : float, default=2.4e6
        Must span all channels.

    Yields
    ------
    complex64 ndarray, shape (sample,)
        Consecutive chunks, scaled for a full scale of 1.
    """
    span_hz = max(network.channels_hz) - min(network.channels_hz) + network.bandwidth_hz
    require_number("`sample_rate_hz`", sample_rate_hz, span_hz, limits.MAX_SAMPLE_RATE_HZ)
    return _iter_chunks(network, sample_rate_hz)


def simulate_isolated_packets(
    network: SimulatedNetwork, sample_rate_hz: float, padding_symbols: float = 0.0
) -> Iterator[tuple[Transmission, Array]]:
    """Yield each packet of `network` with its own samples, and omit the silence between them.

    The samples are complex64 with noise, centered on the packet's channel. The first up-chirp
    starts within half a chip of `padding_symbols` symbols after sample 0, and as much noise follows
    the packet.
    """
    require_number(
        "`sample_rate_hz`", sample_rate_hz, network.bandwidth_hz, limits.MAX_SAMPLE_RATE_HZ
    )
    rng = np.random.default_rng([network.seed, 2, network.traffic_seed])
    chip_samples = sample_rate_hz / network.bandwidth_hz
    noise_rms = _choose_noise_rms(network, sample_rate_hz)
    for transmission in iter_transmissions(network):
        padding = padding_symbols * (1 << transmission.sf) * chip_samples
        start = padding + rng.uniform(-0.5, 0.5) * chip_samples
        packet = _synthesize_transmission(transmission, sample_rate_hz, start)
        center_hz = transmission.channel_hz
        packet = _receive_packet(transmission, packet, sample_rate_hz, center_hz, noise_rms, rng)
        samples = _draw_noise(len(packet) + round(padding), noise_rms, rng)
        samples[: len(packet)] += packet
        yield transmission, samples


def _iter_chunks(network: SimulatedNetwork, sample_rate_hz: float) -> Iterator[Array]:
    rng = np.random.default_rng([network.seed, 2, network.traffic_seed])
    noise_rms = _choose_noise_rms(network, sample_rate_hz)
    lead_samples = 2 * LEAD_CHIPS * sample_rate_hz / network.bandwidth_hz
    total = round(network.duration_s * sample_rate_hz)

    def synthesize_item(transmission: Transmission) -> tuple[int, Transmission, Array]:
        start = transmission.time_s * sample_rate_hz
        first = math.floor(start - lead_samples)
        return (
            first,
            transmission,
            _synthesize_transmission(transmission, sample_rate_hz, start - first),
        )

    packets = parallel_map(synthesize_item, iter_transmissions(network))
    upcoming = next(packets, None)
    # The first sample index and the samples of each packet that is on the air.
    active: list[tuple[int, Array]] = []
    for begin in range(0, total, _CHUNK_SAMPLES):
        end = min(begin + _CHUNK_SAMPLES, total)
        while upcoming and upcoming[0] < end:
            packet = _receive_packet(
                *upcoming[1:], sample_rate_hz, network.center_hz, noise_rms, rng
            )
            active.append((upcoming[0], packet))
            upcoming = next(packets, None)
        chunk = _draw_noise(end - begin, noise_rms, rng)
        for first, packet in active:
            overlap = packet[max(begin - first, 0) : end - first]
            chunk[max(first - begin, 0) :][: len(overlap)] += overlap
        active = [(first, packet) for first, packet in active if first + len(packet) > end]
        yield chunk


def _choose_noise_rms(network: SimulatedNetwork, sample_rate_hz: float) -> float:
    loudest = 10 ** (network.snr_db[1] / 20) * math.sqrt(network.bandwidth_hz / sample_rate_hz)
    return float(min(_MAX_NOISE_RMS, _MAX_AMPLITUDE / loudest))


def _draw_noise(count: int, noise_rms: float, rng: np.random.Generator) -> Array:
    noise = rng.standard_normal(2 * count, dtype=np.float32)
    noise *= noise_rms / math.sqrt(2)
    return noise.view(np.complex64)


def _synthesize_transmission(
    transmission: Transmission, sample_rate_hz: float, start_sample: float
) -> Array:
    chip_rate_hz = transmission.bandwidth_hz * (1 + transmission.crystal_error)
    return synthesize_packet(
        transmission.device, transmission.layout, chip_rate_hz, sample_rate_hz, start_sample
    )


def _receive_packet(
    transmission: Transmission,
    samples: Array,
    sample_rate_hz: float,
    center_hz: float,
    noise_rms: float,
    rng: np.random.Generator,
) -> Array:
    """Return the packet at its carrier frequency and amplitude, with a random phase."""
    offset_hz = transmission.channel_hz + transmission.cfo_hz - center_hz
    in_band_noise_rms = noise_rms * math.sqrt(transmission.bandwidth_hz / sample_rate_hz)
    packet = samples * np.float32(in_band_noise_rms * 10 ** (transmission.snr_db / 20))
    derotate_rows(packet[None], -rng.uniform(size=1), np.array([-offset_hz / sample_rate_hz]), 0)
    return np.asarray(packet)
