"""Storage of a pipe's preambles while it runs, since it cannot be read again."""

import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.extraction.selection import LabeledPacket
from chirpmark.io.burst_file import BURST_DTYPE, BurstTable, RecordingInfo, compute_lengths
from chirpmark.io.burst_writer import commit_bursts
from chirpmark.io.duplicates import DuplicateIndex

COMMIT_INTERVAL_S = 1.0


class LiveWriter:
    """A context manager whose thread commits new packets to `output`, at most once a second.

    `existing` is an open snapshot of `output`. Until the pipe ends, its recordings have a random
    digest.

    Attributes
    ----------
    label_counts : Counter
        The number of bursts committed under each label.
    """

    def __init__(
        self,
        output: Path,
        existing: BurstTable,
        extractor: PacketExtractor,
        name: str,
        offsets_chosen: bool,
    ) -> None:
        self.label_counts = Counter[str]()
        self._output, self._index, self._extractor = output, DuplicateIndex(existing), extractor
        self._name, self._offsets_chosen, self._digest = name, offsets_chosen, uuid.uuid4().hex
        self._queue: SimpleQueue[LabeledPacket | None] = SimpleQueue()
        self._is_closed = threading.Event()

    def __enter__(self) -> LiveWriter:
        pool = ThreadPoolExecutor(1)
        self._future = pool.submit(self._commit_until_closed)
        pool.shutdown(wait=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._is_closed.set()
        self._future.result()

    def add_packet(self, packet: LabeledPacket) -> None:
        """Queue `packet`, or raise the error of an earlier commit."""
        if self._future.done():
            self._future.result()
        self._queue.put(packet)

    def _commit_until_closed(self) -> None:
        while True:
            items = [self._queue.get() for _ in range(max(1, self._queue.qsize()))]
            if packets := [item for item in items if item is not None]:
                self._commit_packets(packets)
            if items[-1] is None:
                break
            self._is_closed.wait(COMMIT_INTERVAL_S)
        if self.label_counts:
            commit_bursts(self._output, BurstTable(), {self._digest: self._extractor.digest})

    def _commit_packets(self, packets: list[LabeledPacket]) -> None:
        rate_hz = self._extractor.recording.sample_rate_hz
        recordings = [
            RecordingInfo(
                self._name, p.label or "", self._digest, rate_hz, p.center_hz, self._offsets_chosen
            )
            for p in packets
        ]
        table = np.array([packet.row for packet in packets], BURST_DTYPE)
        lengths = compute_lengths(table)
        table["recording"], table["first_sample"] = range(len(table)), np.cumsum(lengths) - lengths
        samples = np.concatenate([np.asarray(p.detection.packet.samples) for p in packets])
        if len(new := self._index.remove_duplicates(BurstTable(recordings, table, samples))):
            commit_bursts(self._output, new)
            self.label_counts.update(new.get_recording_field("label").tolist())
