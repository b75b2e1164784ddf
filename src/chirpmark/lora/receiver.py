"""Decoding of the packets that a detector finds in a stream, with bounded memory."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.lora import preamble
from chirpmark.lora.baseband import PacketBaseband
from chirpmark.lora.demodulator import MAX_CLOCK_ERROR, Demodulator, LinearTrack
from chirpmark.lora.frame import Frame, decode_frame
from chirpmark.lora.packet import AlignedPacket, DecodedPacket, DecodeOptions

_MAX_UPCHIRPS = 8
_MARGIN_CHIPS = 16


def decode_stream(
    detector: PacketDetector, batches: Iterable[list[Packet]], options: DecodeOptions
) -> Iterator[tuple[Packet, DecodedPacket | None]]:
    """Decode each detected packet as its samples arrive.

    Only each unfinished packet's own channel is kept, at a few samples per chip.

    Parameters
    ----------
    detector : PacketDetector
    batches : iterable of list of Packet
        The output of `detector.process_chunks`.
    options : DecodeOptions

    Yields
    ------
    Packet, and DecodedPacket or None
        Every detection, in order of its start. None if it has no valid PHY header.
    """
    receivers: deque[_PacketReceiver] = deque()
    for packets in batches:
        receivers.extend(_PacketReceiver(packet, detector, options) for packet in packets)
        active = [receiver for receiver in receivers if not receiver.is_finished]
        sample_count = sum(detector.buffer.end - receiver.next_input_sample for receiver in active)
        detector.map_parallel(_PacketReceiver.decode_buffered, active, sample_count)
        detector.retain_from_sample = min(
            (receiver.next_input_sample for receiver in active if not receiver.is_finished),
            default=math.inf,
        )
        while receivers and receivers[0].is_finished:
            receiver = receivers.popleft()
            yield receiver.packet, receiver.result


class _PacketReceiver:
    """Runs `_receive_packet` for one detection, supplying the samples that it requests."""

    def __init__(self, packet: Packet, detector: PacketDetector, options: DecodeOptions) -> None:
        self.packet, self._detector = packet, detector
        self.result: DecodedPacket | None = None
        self._baseband: PacketBaseband | None = None
        if packet.sfd_sample is not None:
            upchirp_count = min(max(packet.n_upchirps, 1), _MAX_UPCHIRPS)
            sfd_chips = _MARGIN_CHIPS + (upchirp_count + preamble.SYNC_SYMBOLS << packet.sf)
            chip_samples = detector.sample_rate_hz / packet.bandwidth_hz
            self._baseband = PacketBaseband(
                packet,
                detector.sample_rate_hz,
                origin_sample=packet.sfd_sample - sfd_chips * chip_samples,
                oversampling=max(options.samples_per_chip or 2, 2),
            )
            self._steps = _receive_packet(self._baseband, sfd_chips, upchirp_count, options)
            self._required_chips = next(self._steps)

    @property
    def is_finished(self) -> bool:
        return self._baseband is None

    @property
    def next_input_sample(self) -> float:
        return self._baseband.next_input_sample if self._baseband else math.inf

    def decode_buffered(self) -> None:
        """Decode as far as the detector's buffer allows."""
        is_final = self._detector.is_finished
        while self._baseband:
            length_chips = self._required_chips * (1 + MAX_CLOCK_ERROR) + _MARGIN_CHIPS
            self._baseband.extend_samples(self._detector.buffer, length_chips, is_final=is_final)
            if self._baseband.length_chips < length_chips and not is_final:
                return
            try:
                self._required_chips = next(self._steps)
            except StopIteration as stop:
                self.result, self._baseband = stop.value, None


def _receive_packet(
    baseband: PacketBaseband, sfd_chips: float, upchirp_count: int, options: DecodeOptions
) -> Generator[float, None, DecodedPacket | None]:
    """Yield the length in chips that `baseband` must reach before each step."""
    packet, chips = baseband.packet, 1 << baseband.packet.sf
    yield sfd_chips + 3 * chips
    demodulator = Demodulator(baseband, sfd_chips, upchirp_count)
    gap_symbols = preamble.SFD_SYMBOLS + preamble.count_fine_sync_symbols(packet.sf)
    frame_chips = demodulator.sfd_chips + gap_symbols * chips

    decoder = decode_frame(packet.sf, packet.bandwidth_hz, options.implicit_header)
    metrics, count = np.empty((0, chips), np.float32), next(decoder)
    while True:
        yield frame_chips + count * chips
        # At the end of the stream, a symbol is demodulated if half of it is present.
        count = min(count, round((baseband.length_chips - frame_chips) / chips))
        if count > len(metrics):
            added = demodulator.demodulate_symbols(
                frame_chips + len(metrics) * chips, count - len(metrics)
            )
            metrics = np.concatenate([metrics, added])
        try:
            count = decoder.send(metrics[: max(count, 0)])
        except StopIteration as stop:
            frame: Frame | None = stop.value
            break
    if frame is None:
        return None

    sync_word = preamble.decode_sync_word(demodulator.sync_metrics)
    track = demodulator.fit_track()
    end_chips = frame_chips + len(frame.symbols) * chips
    cfo_hz = track.get_cfo_bins((frame_chips + end_chips) / 2) * packet.bandwidth_hz / chips
    aligned = None
    if options.samples_per_chip:
        sync_symbols = preamble.select_sync_symbols(demodulator.sync_metrics, sync_word)
        leading = np.pad(sync_symbols, (upchirp_count, 0))
        runs = {demodulator.sfd_chips - len(leading) * chips: leading, frame_chips: frame.symbols}
        aligned = _align_runs(demodulator, track, runs, options.samples_per_chip)
    return DecodedPacket(
        frame=frame,
        link=options.parse_link_header(frame, sync_word),
        sync_word=sync_word,
        offset_hz=float(packet.offset_hz + (-cfo_hz if "inverted" in packet.flags else cfo_hz)),
        clock_error_ppm=-1e6 * track.delay_slope,
        end_sample=baseband.locate_sample(track.locate_chip(end_chips)),
        aligned=aligned,
    )


def _align_runs(
    demodulator: Demodulator, track: LinearTrack, runs: dict[float, Array], samples_per_chip: int
) -> AlignedPacket:
    """`runs` maps the position of each contiguous run of symbols to their cyclic shifts."""
    rows = [
        demodulator.align_symbols(track, start_chips, len(symbols), samples_per_chip)
        for start_chips, symbols in runs.items()
    ]
    return AlignedPacket(
        samples=np.concatenate(rows),
        symbols=np.concatenate(list(runs.values())),
        previous_symbols=np.concatenate([np.r_[-1, symbols[:-1]] for symbols in runs.values()]),
        samples_per_chip=samples_per_chip,
    )
