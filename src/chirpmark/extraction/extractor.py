"""Detection of the packets in a recording, with their metadata and rejection reasons."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.progress import track_progress
from chirpmark.core.text import escape_control_characters
from chirpmark.core.validation import require_int
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.settings import DEFAULT_BANDWIDTHS_HZ
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.extraction.channels import ChannelMap
from chirpmark.extraction.metadata import PacketMetadata
from chirpmark.extraction.stream_check import StreamCheck
from chirpmark.io.read_options import ExtractionSettings, ReadOptions
from chirpmark.io.recordings import Recording

if TYPE_CHECKING:
    from chirpmark.lora.packet import DecodedPacket, DecodeOptions

logger = logging.getLogger(__name__)

OPTIONAL_FLAGS = ("inverted", "overlapped")
"""A complete preamble with one of these flags is used only on request."""

REJECTION_REASONS = {
    "cut": "the recording starts or ends inside the preamble",
    "dropped": "samples were dropped inside the preamble",
    "short": "the preamble has only {count} up-chirps",
    "inverted": "IQ is inverted: a downlink, or I and Q are swapped",
    "overlapped": "another signal overlaps the preamble",
}


@dataclass(frozen=True)
class Detection:
    """The detector's output for one packet, with its metadata.

    `decoded` is None if decoding was not requested, or if the packet has no valid PHY header.
    """

    packet: Packet
    metadata: PacketMetadata
    decoded: DecodedPacket | None = None

    def get_rejection_reason(self, keep: Collection[str] = ()) -> str | None:
        """Return why the preamble is unusable, or None. `keep` is a subset of `OPTIONAL_FLAGS`."""
        for flag, reason in REJECTION_REASONS.items():
            if flag in self.metadata.flags and flag not in keep:
                return reason.format(count=self.metadata.n_upchirps)
        return "the preamble is corrupt" if self.packet.samples is None else None


class PacketExtractor:
    """One pass over a recording. Iteration yields a `Detection` as each packet is found.

    Parameters
    ----------
    recording : Recording
    options : ReadOptions
    n_symbols : int, default=8
        The up-chirps to extract from each preamble. With 0, none are.
    trained : ExtractionSettings, optional
        The frequency reference of the model that the packets are for.
    decode_options : DecodeOptions, optional
        If set, each packet is also decoded, and is yielded once its payload has ended.

    Attributes
    ----------
    sample_count, packet_count : int
        The samples read and the packets found so far.
    check : StreamCheck
        It ends the pass early if the samples are not in the declared format.
    """

    def __init__(
        self,
        recording: Recording,
        options: ReadOptions,
        n_symbols: int = 8,
        *,
        trained: ExtractionSettings | None = None,
        decode_options: DecodeOptions | None = None,
    ) -> None:
        require_int("`n_symbols`", n_symbols, 0, limits.MAX_SYMBOLS)
        bandwidth_hz = options.bandwidth_hz or DEFAULT_BANDWIDTHS_HZ[0]
        if recording.sample_rate_hz < bandwidth_hz:
            raise ChirpmarkError(
                f"The sample rate of {recording.name}, {recording.sample_rate_hz:g} Hz, is below "
                f"the bandwidth, {bandwidth_hz:g} Hz. Check `sample_rate_hz` and `bandwidth_hz`, "
                "and that it is baseband IQ and not demodulated audio."
            )
        self.recording, self.options, self.n_symbols = recording, options, n_symbols
        self.sample_count = self.packet_count = 0
        self.check = StreamCheck(recording, options)
        self._decode_options, self._hasher = decode_options, xxhash.xxh3_128()
        self._channels = ChannelMap(
            options.channels_hz or (), recording.sample_rate_hz / 2, trained or ExtractionSettings()
        )
        self._offsets_hz, self._warnings = self._channels.check_recording(recording)

    @property
    def is_live(self) -> bool:
        return self.recording.n_samples is None

    @property
    def digest(self) -> str:
        """The hash of the samples read so far."""
        return self._hasher.hexdigest()

    @cached_property
    def detector(self) -> PacketDetector:
        detector = PacketDetector(
            self.recording.sample_rate_hz,
            sf=self.options.sf,
            bandwidth_hz=self.options.bandwidth_hz,
            channels_hz=self._offsets_hz or None,
            n_symbols=self.n_symbols,
            clip_level=self.recording.clip_level,
        )
        detector.is_next_chunk_ready = self.recording.is_next_chunk_ready
        return detector

    def __iter__(self) -> Iterator[Detection]:
        batches = self.iter_packet_batches()
        if self._decode_options is None:
            return (self.create_detection(packet) for packets in batches for packet in packets)
        from chirpmark.lora.receiver import decode_stream

        pairs = decode_stream(self.detector, batches, self._decode_options)
        return (self.create_detection(packet, decoded) for packet, decoded in pairs)

    def iter_packet_batches(self) -> Iterator[list[Packet]]:
        """Yield the new packets after each block of samples, as `detector.process_chunks` does."""
        for warning in (*self.recording.warnings, *self._warnings):
            logger.warning(escape_control_characters(f"{self.recording.name}: {warning}"))
        for packets in self.detector.process_chunks(self._iter_chunks()):
            # After a retune, an offset that is searched may no longer be a channel.
            packets = [
                packet
                for packet in packets
                if self._channels.is_searched(
                    packet.offset_hz, self._get_center_hz(packet), packet.bandwidth_hz
                )
                and self.check.accept_packet(packet, self.detector.buffer)
            ]
            self.packet_count += len(packets)
            yield packets
        del self.detector  # Frees its sample buffer.

    def create_detection(self, packet: Packet, decoded: DecodedPacket | None = None) -> Detection:
        center_hz = self._get_center_hz(packet)
        cfo_hz, channel_hz = self._channels.locate_carrier(packet.offset_hz, center_hz)
        capture = self.recording.find_capture(packet.start_sample)
        reference_sample, reference_s = capture.start_sample, capture.time_s
        if self.is_live:
            reference_sample, reference_s = self.sample_count, self.recording.get_arrival_s()
        elapsed_s = (packet.start_sample - reference_sample) / self.recording.sample_rate_hz
        metadata = PacketMetadata(
            file=self.recording.name,
            start_sample=float(packet.start_sample),
            sf=int(packet.sf),
            bandwidth_hz=float(packet.bandwidth_hz),
            offset_hz=float(packet.offset_hz),
            cfo_hz=float(cfo_hz),
            channel_hz=float(channel_hz),
            snr_db=float(packet.snr_db),
            time_s=float(reference_s + elapsed_s),
            n_upchirps=int(packet.n_upchirps),
            flags=tuple(packet.flags),
            center_hz=center_hz,
        )
        return Detection(packet, metadata, decoded)

    def _get_center_hz(self, packet: Packet) -> float:
        # At the end of the first up-chirp, since the start may be estimated just before a retune.
        symbol_samples = 2**packet.sf * self.recording.sample_rate_hz / packet.bandwidth_hz
        center_hz = self.recording.find_capture(packet.start_sample + symbol_samples).center_hz
        return nan if center_hz is None else float(center_hz)

    def _iter_chunks(self) -> Iterator[Array]:
        name = escape_control_characters(Path(self.recording.name).name)
        with track_progress(name, self.recording.n_samples, "sample") as advance:
            for chunk in self.recording.iter_chunks():
                if not self.check.accept_chunk(chunk):
                    return
                self._hasher.update(chunk.data)
                self.sample_count += len(chunk)
                if not self.is_live:
                    advance(len(chunk))
                yield chunk
