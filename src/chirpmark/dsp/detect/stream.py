"""The streaming detector: buffering, scanning, and output in order of start time."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from chirpmark.core import limits
from chirpmark.core.arrays import split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.threads import get_thread_count, start_shared_map
from chirpmark.core.validation import require_int, require_number
from chirpmark.dsp.detect.deduplication import compute_symbol_samples, is_duplicate_detection
from chirpmark.dsp.detect.estimation import estimate_packet
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.sample_buffer import SampleBuffer
from chirpmark.dsp.detect.scan import Scanner, create_scanners
from chirpmark.dsp.detect.settings import list_hypotheses

_BLOCK_SAMPLES = 1 << 20
# Below this many samples of work, thread dispatch costs more than it saves.
_MIN_PARALLEL_SAMPLES = 1 << 18
_TIME_SMOOTHING = 0.1
# The CFO of a crystal with 50 ppm of error, at 1 GHz.
_MAX_CFO_HZ = 50e3


def find_packets(
    chunks: Iterable[NDArray[np.complex64]],
    sample_rate_hz: float,
    *,
    sf: int | None = None,
    bandwidth_hz: float | None = None,
    channels_hz: Sequence[float] | None = None,
    n_symbols: int = 8,
    clip_level: float | None = None,
) -> Iterator[Packet]:
    """Detect the LoRa packets in a stream, in one pass and in bounded memory.

    Parameters
    ----------
    chunks : iterable of complex64, shape (sample,)
        Baseband IQ, split at any indices. Chunks are consumed lazily.
    sample_rate_hz : float
        At least one sample per chip.
    sf : int, optional
        Spreading factor. By default, SF5 to SF12 are searched.
    bandwidth_hz : float, optional
        By default, those of 62.5, 125, 250 and 500 kHz that fit in `sample_rate_hz` are searched.
        A data sheet's rounded value, such as 41.7e3, denotes the chip's exact bandwidth.
    channels_hz : sequence of float, optional
        Channel frequencies relative to the recording's center. A packet is dropped unless it is
        within max(half its bandwidth, 50 kHz) of one of them.
    n_symbols : int, default=8
        Number of up-chirps in each packet's `samples`.
    clip_level : float, optional
        Magnitude of I or Q at which the recorder saturates.

    Yields
    ------
    Packet
        In order of `start_sample`.

    Raises
    ------
    ChirpmarkError
        If a parameter is out of range, before any chunk is read; or if a chunk is not complex.
    """
    require_int("n_symbols", n_symbols, 1, limits.MAX_SYMBOLS)
    detector = PacketDetector(
        sample_rate_hz,
        sf=sf,
        bandwidth_hz=bandwidth_hz,
        channels_hz=channels_hz,
        n_symbols=n_symbols,
        clip_level=clip_level,
    )
    return (packet for packets in detector.process_chunks(chunks) for packet in packets)


class PacketDetector:
    """`find_packets` for a consumer that also reads the samples after each preamble.

    It takes the same parameters. `n_symbols=0` skips burst extraction.

    Attributes
    ----------
    buffer : SampleBuffer
        While `process_chunks` is suspended, it holds the newest block and the yielded packets.
    retain_from_sample : float
        Set by the consumer. Samples from this index on stay in `buffer`.
    is_next_chunk_ready : callable
        Set by the consumer. If it returns True, as for a file, a block is scanned while the
        consumer and the reader run, and its packets are yielded one block later.
    is_finished : bool
        Whether the input has ended.
    """

    def __init__(
        self,
        sample_rate_hz: float,
        *,
        sf: int | None = None,
        bandwidth_hz: float | None = None,
        channels_hz: Sequence[float] | None = None,
        n_symbols: int = 8,
        clip_level: float | None = None,
    ) -> None:
        require_number("sample_rate_hz", sample_rate_hz, 1e3, limits.MAX_SAMPLE_RATE_HZ)
        require_int("n_symbols", n_symbols, 0, limits.MAX_SYMBOLS)
        if clip_level is not None:
            require_number("clip_level", clip_level, 1e-12, 1e12)
        self.sample_rate_hz = rate_hz = float(sample_rate_hz)
        self._channels_hz = [] if channels_hz is None else list(channels_hz)
        for channel_hz in self._channels_hz:
            require_number("Each of channels_hz", channel_hz, -rate_hz / 2, rate_hz / 2)
        hypotheses = list_hypotheses(rate_hz, sf, bandwidth_hz)
        self._n_symbols, self._clip_level = n_symbols, clip_level
        self.retain_from_sample, self.is_finished = np.inf, False
        self.is_next_chunk_ready: Callable[[], bool] = lambda: False
        self.buffer = SampleBuffer()
        self._scanners = create_scanners(hypotheses)
        self._scan_seconds = dict.fromkeys(self._scanners, 0.0)
        self._pending: list[Packet] = []
        self._recent: list[Packet] = []
        # One pool for the whole stream: thread start-up is a large part of a chunk's time.
        self._thread_count = get_thread_count()
        self._pool = ThreadPoolExecutor(max(1, self._thread_count - 1))

    def process_chunks(self, chunks: Iterable[NDArray[np.complex64]]) -> Iterator[list[Packet]]:
        """Yield the new packets after each block of at most 2**20 samples, and at the end."""
        results: Iterator[list[Packet]] = iter(())
        with self._pool:
            for block in chain.from_iterable(map(_split_blocks, chunks)):
                # The scanners read a snapshot, which stays valid until samples are moved.
                if is_appended := self.buffer.has_capacity(len(block)):
                    self.buffer.append(block)
                packets = self._collect_packets(results)
                self._discard_samples(packets)
                if not is_appended:
                    self.buffer.append(block)
                is_deferred = self.is_next_chunk_ready()
                results = self._start_scan(len(block), is_deferred)
                yield packets if is_deferred else packets + self._collect_packets(results)
            packets = self._collect_packets(results)
            self.is_finished = True
            yield packets + self._collect_packets(self._start_scan(0, False))

    def map_parallel[T, R](
        self, function: Callable[[T], R], items: list[T], size: float
    ) -> list[R]:
        """Map on the detector's threads if `size`, the work in samples, is large enough."""
        return list(self._start_map(function, items, size if len(items) > 1 else 0))

    def _start_scan(self, block_size: int, is_deferred: bool) -> Iterator[list[Packet]]:
        # The slowest goes first, so that the threads finish together.
        scanners = sorted(self._scanners, key=self._scan_seconds.__getitem__, reverse=True)
        size = block_size * len(scanners) if is_deferred or len(scanners) > 1 else 0
        return self._start_map(partial(self._run_scanner, copy.copy(self.buffer)), scanners, size)

    def _start_map[T, R](
        self, function: Callable[[T], R], items: list[T], size: float
    ) -> Iterator[R]:
        """Start on the pool, or defer the calls until their results are collected."""
        if self._thread_count > 1 and size >= _MIN_PARALLEL_SAMPLES:
            return start_shared_map(self._pool, function, items)
        return map(function, items)

    def _collect_packets(self, results: Iterator[list[Packet]]) -> list[Packet]:
        """Wait for the scanners, and return the packets that no undetected one can precede."""
        self._pending += chain.from_iterable(results)
        self._pending.sort(key=lambda packet: (packet.start_sample, packet.offset_hz, packet.sf))
        return list(self._release_packets())

    def _discard_samples(self, unreported: list[Packet]) -> None:
        begins = [scanner.begin for scanner in self._scanners] + [
            packet.start_sample - compute_symbol_samples(packet, self.sample_rate_hz)
            for packet in unreported + self._pending
        ]
        self.buffer.discard_before(int(min(self.retain_from_sample, *begins)) - 1)

    def _run_scanner(self, buffer: SampleBuffer, scanner: Scanner) -> list[Packet]:
        start_s = time.thread_time()
        tracks = scanner.flush_tracks(buffer) if self.is_finished else scanner.scan_samples(buffer)
        packets = [estimate_packet(t, buffer, self._n_symbols, self._clip_level) for t in tracks]
        elapsed_s = time.thread_time() - start_s
        self._scan_seconds[scanner] += _TIME_SMOOTHING * (elapsed_s - self._scan_seconds[scanner])
        return [packet for packet in packets if packet]

    def _release_packets(self) -> Iterator[Packet]:
        while self._pending and (
            self.is_finished or self._is_earliest(self._pending[0].start_sample)
        ):
            packet = self._pending.pop(0)
            self._recent = [
                other
                for other in self._recent
                if packet.start_sample - other.start_sample
                < (other.n_upchirps + 3) * compute_symbol_samples(other, self.sample_rate_hz)
            ]
            others = self._recent + self._pending
            if not any(
                is_duplicate_detection(packet, other, self.sample_rate_hz) for other in others
            ):
                self._recent.append(packet)
                distances_hz = (abs(packet.offset_hz - hz) for hz in self._channels_hz)
                if min(distances_hz, default=0.0) <= max(packet.bandwidth_hz / 2, _MAX_CFO_HZ):
                    yield packet

    def _is_earliest(self, start_sample: float) -> bool:
        return not any(scanner.may_precede(start_sample) for scanner in self._scanners)


def _split_blocks(chunk: NDArray[np.complex64]) -> list[NDArray[np.complex64]]:
    chunk = np.asarray(chunk)
    if chunk.ndim != 1 or chunk.dtype.kind != "c":
        raise ChirpmarkError(f"chunks must be 1-D and complex; got {chunk.dtype} {chunk.shape}.")
    return split_chunks(chunk, _BLOCK_SAMPLES)
