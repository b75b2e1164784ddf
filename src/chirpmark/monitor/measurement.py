"""The carrier frequency and PLL step response of one packet."""

import math
from dataclasses import dataclass, replace

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import SAMPLES_PER_CHIP, Batch, Radio
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.dsp.phase import wraps
from chirpmark.extraction.decoding import DecodeResult
from chirpmark.extraction.packet_features import PACKET_OPTIONS, measure_packet_wraps
from chirpmark.lora.bursts import demodulate_bursts
from chirpmark.lora.packet import DecodedPacket
from chirpmark.lora.receiver import decode_stream
from chirpmark.stages.align import Align
from chirpmark.stages.phase import measure_burst_wraps


@dataclass(frozen=True)
class Measurement:
    """What the verifier needs from a packet.

    Attributes
    ----------
    response : WrapResponse
        With one row.
    carrier_hz : float
        Relative to 0 Hz, or to the recording's center frequency if that is unknown.
    sf : int
    bandwidth_hz : float
    """

    response: wraps.WrapResponse
    carrier_hz: float
    sf: int
    bandwidth_hz: float

    @property
    def snr_db(self) -> float:
        """The SNR in the LoRa bandwidth that the scatter between the wraps implies."""
        noise_power = 2 * float(self.response.wrap_count[0] * self.response.noise[0])
        return 10 * math.log10(self.response.rate / (noise_power + 1e-10))

    @property
    def carrier_variance_hz2(self) -> float:
        """The Cramer-Rao bound for a tone of N chips: 3 bandwidth^2 / (2 pi^2 SNR N^3)."""
        chips = int(self.response.wrap_count[0]) << self.sf
        return 3 * self.bandwidth_hz**2 / (2 * math.pi**2 * 10 ** (self.snr_db / 10) * chips**3)


def measure_samples(samples: Array, radio: Radio, center_hz: float = 0.0) -> Measurement | str:
    """Measure a burst of `radio` or a whole packet, or return why that is not possible."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "c":
        raise ChirpmarkError(
            f"samples must be complex with shape (sample,); got {samples.dtype} {samples.shape}."
        )
    with np.errstate(over="ignore"):
        samples = samples.astype(np.complex64)
    if len(samples) == radio.burst_samples:
        return _measure_burst(samples, radio, center_hz)

    detector = PacketDetector(radio.sample_rate_hz, sf=radio.sf, bandwidth_hz=radio.bandwidth_hz)
    packets = list(decode_stream(detector, detector.process_chunks([samples]), PACKET_OPTIONS))
    # Repeated payload symbols may be detected as another preamble.
    packets = [pair for pair in packets if pair[1]] or packets
    if len(packets) == 1:
        return _measure_detection(*packets[0], center_hz)
    symbol_samples = radio.chips * radio.samples_per_chip
    symbol_count = round(len(samples) / symbol_samples)
    is_burst = len(samples) == round(symbol_count * symbol_samples)
    if not packets and radio.is_auto and is_burst and 0 < symbol_count <= limits.MAX_SYMBOLS:
        demodulated = demodulate_bursts(samples[None], radio)
        if demodulated.is_valid[0]:
            radio = replace(radio, symbols=demodulated.symbols[0].tolist())
            return _measure_burst(samples, radio, center_hz)
    return (
        f"the samples are not a burst of {radio.burst_samples} samples, and contain "
        f"{len(packets)} packets of SF{radio.sf} at {radio.bandwidth_hz / 1e3:g} kHz, not one"
    )


def _measure_burst(
    samples: Array, radio: Radio, center_hz: float, removed_hz: float = 0.0
) -> Measurement | str:
    """Measure `radio.burst_samples` samples whose 0 Hz is at `center_hz + removed_hz`."""
    batch = Align().transform(Batch(samples[None], radio, {"removed_hz": np.array([removed_hz])}))
    if reason := batch.columns["reason"][0]:
        return f"the burst {reason}"
    if batch.columns["is_overlapped"][0]:
        return "another signal overlaps the burst"
    response = measure_burst_wraps(batch)
    if response.wrap_count[0] < wraps.MIN_WRAPS:
        return f"the burst {wraps.TOO_FEW_WRAPS}"
    carrier_hz = center_hz + float(batch.columns["cfo_hz"][0])
    return Measurement(response, carrier_hz, radio.sf, radio.bandwidth_hz)


def measure_result(result: DecodeResult) -> Measurement | str:
    """Measure a packet that was decoded with `PACKET_OPTIONS`."""
    metadata, response = result.metadata, measure_packet_wraps(result.packet)
    if not (result.packet and response and metadata.sf and metadata.bandwidth_hz):
        return result.reason or f"the packet {wraps.TOO_FEW_WRAPS}"
    carrier_hz = (result.center_hz or 0.0) + result.packet.offset_hz
    return Measurement(response, carrier_hz, metadata.sf, metadata.bandwidth_hz)


def _measure_detection(
    packet: Packet, decoded: DecodedPacket | None, center_hz: float = 0.0
) -> Measurement | str:
    """Measure a packet that was decoded with `PACKET_OPTIONS`, or else its preamble."""
    if decoded and (response := measure_packet_wraps(decoded)):
        return Measurement(response, center_hz + decoded.offset_hz, packet.sf, packet.bandwidth_hz)
    if packet.samples is None:
        return "the packet was not decoded, and its preamble is incomplete"
    symbols = (0,) * (len(packet.samples) // SAMPLES_PER_CHIP >> packet.sf)
    radio = Radio(packet.sf, packet.bandwidth_hz, SAMPLES_PER_CHIP * packet.bandwidth_hz, symbols)
    return _measure_burst(packet.samples, radio, center_hz, packet.offset_hz)
