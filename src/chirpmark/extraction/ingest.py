"""Extraction of preambles from recordings into a burst file."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.limits import MAX_SYMBOLS
from chirpmark.core.text import escape_control_characters, normalize_unicode
from chirpmark.core.validation import require_choice, require_int
from chirpmark.extraction.addresses import CounterTracker, review_addresses
from chirpmark.extraction.cfo_clusters import CfoRange, find_label_clusters, format_clusters
from chirpmark.extraction.diagnostics import EmptyRecordingReporter
from chirpmark.extraction.extractor import OPTIONAL_FLAGS, REJECTION_REASONS, PacketExtractor
from chirpmark.extraction.live_writer import LiveWriter
from chirpmark.extraction.selection import LabeledPacket, format_rejections, iter_labeled_packets
from chirpmark.extraction.spool import BurstSpool
from chirpmark.io.burst_file import BurstTable
from chirpmark.io.burst_writer import append_bursts, open_output
from chirpmark.io.duplicates import DuplicateIndex
from chirpmark.io.filenames import InputFile, list_inputs
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import open_recording
from chirpmark.lora.packet import DecodeOptions

logger = logging.getLogger(__name__)

MAX_LABEL_CHARACTERS = 255


@dataclass(frozen=True)
class ExtractOptions:
    """Which preambles to store, and under which label.

    Parameters
    ----------
    label : str, optional
        The device of every packet. By default, the name of its file or directory.
    label_by : {"address"}, optional
        Label each packet with the address that it carries.
    n_symbols : int, default=8
        The up-chirps to store.
    keep : collection of str
        The `OPTIONAL_FLAGS` that do not reject a preamble.
    offsets : CfoRange, optional
        The CFOs to store. It also disables the check for several transmitters under one label.
    """

    label: str | None = None
    label_by: str | None = None
    n_symbols: int = 8
    keep: Collection[str] = ()
    offsets: CfoRange | None = None

    def __post_init__(self) -> None:
        require_int("`n_symbols`", self.n_symbols, 1, MAX_SYMBOLS)
        if self.label_by is not None:
            require_choice("`label_by`", self.label_by, "address")
        if self.label is not None and self.label_by:
            raise ChirpmarkError("Set either `label` or `label_by`, not both.")
        if self.label is not None and not (
            self.label.strip() and len(self.label) <= MAX_LABEL_CHARACTERS
        ):
            raise ChirpmarkError(f"`label` must have 1 to {MAX_LABEL_CHARACTERS} characters.")

    def get_label(self, file: InputFile) -> str | None:
        return None if self.label_by else normalize_unicode(self.label or file.label)


def extract_preambles(
    paths: Sequence[str],
    output: Path,
    read_options: ReadOptions,
    options: ExtractOptions,
    on_packet: Callable[[LabeledPacket], None],
) -> int:
    """Append the usable preambles of `paths` to `output`, and return how many it now contains.

    `on_packet` receives each packet as it is found. The packets of files are appended at the end,
    all or none. If there is a pipe, all packets are appended as they come.
    """
    files = list_inputs(paths, any_extension=bool(read_options.format))
    # The output may be inside a directory of recordings.
    files = [f for f in files if f.path in paths or Path(f.path).resolve() != output.resolve()]
    if not (options.label or options.label_by):
        _require_distinct_labels(files)
    with open_output(output, verify_samples=False) as existing:
        job = _ExtractionJob(files, output, read_options, options, on_packet)
        with BurstSpool(output.resolve().parent) as spool:
            if any(extractor.is_live for extractor in job.extractors):
                return job.extract_live(spool)
            return job.extract_files(spool, existing)


def _require_distinct_labels(files: list[InputFile]) -> None:
    first_files: dict[str, InputFile] = {}
    for file in files:
        first = first_files.setdefault(file.label, file)
        if first is not file and first.label_directory.resolve() != file.label_directory.resolve():
            raise ChirpmarkError(
                f"{first.path} and {file.path} are in different directories, but both would be "
                f"labeled {file.label!r}. Pass the directory that has a subdirectory for each "
                "device, or set `label` if they are one device, or extract them separately."
            )


class _ExtractionJob:
    def __init__(
        self,
        files: list[InputFile],
        output: Path,
        read_options: ReadOptions,
        options: ExtractOptions,
        on_packet: Callable[[LabeledPacket], None],
    ) -> None:
        self._files, self._output, self._options, self._on_packet = (
            files,
            output,
            options,
            on_packet,
        )
        decode_options = DecodeOptions() if options.label_by else None
        self.extractors = [
            PacketExtractor(
                recording, read_options, options.n_symbols, decode_options=decode_options
            )
            for recording in (open_recording(file.path, read_options) for file in files)
        ]
        self._reporter, self._counters = EmptyRecordingReporter(), CounterTracker()
        self._rejections, self._usable_count = Counter[str](), 0

    def extract_files(self, spool: BurstSpool, existing: BurstTable) -> int:
        try:
            for file, extractor in zip(self._files, self.extractors, strict=True):
                self._spool_file(spool, file, extractor)
        except KeyboardInterrupt, SystemExit:
            logger.warning("Interrupted. Nothing was stored.")
            raise
        new = DuplicateIndex(existing).remove_duplicates(spool.pop_bursts())
        labels = new.get_recording_field("label")
        excluded = self._review_labels(BurstTable.join_tables(existing, new), set(labels.tolist()))
        is_excluded = np.isin(labels, list(excluded))
        self._usable_count -= int(is_excluded.sum())
        self._log_summary(self._append_bursts(new[~is_excluded]))
        return self._usable_count

    def extract_live(self, spool: BurstSpool) -> int:
        counts = Counter[str]()
        for file, extractor in zip(self._files, self.extractors, strict=True):
            if not extractor.is_live:
                self._spool_file(spool, file, extractor)
                counts += self._append_bursts(spool.pop_bursts())
                continue
            offsets_chosen = bool(self._options.offsets)
            with (
                open_output(self._output) as existing,
                LiveWriter(self._output, existing, extractor, file.name, offsets_chosen) as writer,
            ):
                for packet in self._iter_usable_packets(file, extractor):
                    writer.add_packet(packet)
            counts += writer.label_counts
        self._log_summary(counts)
        with open_output(self._output, verify_samples=False) as stored:
            self._review_labels(stored, set(counts), is_stored=True)
        return self._usable_count

    def _spool_file(self, spool: BurstSpool, file: InputFile, extractor: PacketExtractor) -> None:
        for packet in self._iter_usable_packets(file, extractor):
            spool.add_packet(packet)
        spool.finish_recording(extractor, file.name, bool(self._options.offsets))

    def _iter_usable_packets(
        self, file: InputFile, extractor: PacketExtractor
    ) -> Iterator[LabeledPacket]:
        options = self._options
        label = options.get_label(file)
        for packet in iter_labeled_packets(extractor, label, options.keep, options.offsets):
            if packet.reason:
                self._rejections[packet.reason] += 1
            else:
                self._usable_count += 1
                self._counters.add_packet(packet)
                yield packet
            self._on_packet(packet)
        if not extractor.packet_count:
            self._reporter.report_recording(extractor)

    def _review_labels(
        self, bursts: BurstTable, labels: set[str], *, is_stored: bool = False
    ) -> set[str]:
        """Check that each of `labels` is one transmitter, and return the addresses to leave out."""
        options = self._options
        if options.label_by:
            bursts = bursts[np.isin(bursts.get_recording_field("label"), list(labels))]
            trusted = labels if options.offsets else ()
            review = review_addresses(bursts, self._counters.interleaved, trusted)
            action, key = ("Left out", "`offsets`")
            if is_stored:
                action, key = "Stored, but unfit for training", "dataset.offsets"
            for message in review.format_messages(action, key):
                logger.warning(message)
            return review.excluded
        for label, rows in bursts.group_rows_by_label().items() if not options.offsets else ():
            if label not in labels or not (clusters := find_label_clusters(bursts[rows])):
                continue
            message = format_clusters(label, clusters)
            if options.label and not is_stored:
                raise ChirpmarkError(
                    f"{message} Nothing was stored. Select one, such as "
                    f"`offsets={clusters[0].cfo_range}`, or keep them all with `offsets=all`."
                )
            message += " They are stored, and training will need dataset.offsets."
            if options.label:
                raise ChirpmarkError(message)
            logger.warning(escape_control_characters(message))
        return set()

    def _append_bursts(self, new: BurstTable) -> Counter[str]:
        if not len(new) and not self._output.exists():
            return Counter()
        # Signal handlers run only on the main thread, so they cannot interrupt HDF5 here.
        with ThreadPoolExecutor(1) as pool:
            return Counter(pool.submit(append_bursts, self._output, new).result().tolist())

    def _log_summary(self, counts: Counter[str]) -> None:
        for line in format_rejections(self._rejections):
            logger.info(line)
        if flags := [
            flag for flag in OPTIONAL_FLAGS if REJECTION_REASONS[flag] in self._rejections
        ]:
            keep = ",".join(dict.fromkeys([*self._options.keep, *flags]))
            logger.info(f"To store {' and '.join(flags)} preambles, set `keep={keep}`.")
        if duplicate_count := self._usable_count - counts.total():
            logger.info(f"Skipped {duplicate_count:,}: already stored.")
        listing = ", ".join(f"{count:,} as {label!r}" for label, count in counts.items())
        message = f"Added to {self._output}: {listing}." if counts else "Nothing was stored."
        logger.info(escape_control_characters(message))
