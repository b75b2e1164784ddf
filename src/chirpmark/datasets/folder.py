"""A data set with one directory for each device, or recordings of a whole network."""

import glob
import logging
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.text import escape_control_characters, normalize_unicode
from chirpmark.core.types import SAMPLES_PER_CHIP, Batch, Radio
from chirpmark.core.validation import require_choice
from chirpmark.datasets.bursts import PreambleDataset, create_mixed_radio_error
from chirpmark.extraction.addresses import CounterTracker
from chirpmark.extraction.diagnostics import EmptyRecordingReporter, diagnose_empty_recording
from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.extraction.packet_features import PACKET_OPTIONS, measure_packet_features
from chirpmark.extraction.selection import format_rejections, iter_labeled_packets
from chirpmark.extraction.spool import BurstSpool
from chirpmark.io import burst_readers as readers
from chirpmark.io import filenames, npy, sigmf_file
from chirpmark.io.dispatch import InputKind, classify_inputs
from chirpmark.io.read_options import ExtractionSettings, ReadOptions, translate_messages
from chirpmark.io.recordings import open_recording, read_layout
from chirpmark.lora.packet import DecodeOptions

logger = logging.getLogger(__name__)

_CONFIG_KEYS = {key: f"dataset.{key}" for key in ("format", "center_hz", "channels_hz", "keep")}
_CONFIG_KEYS |= {key: f"dataset.radio.{key}" for key in ("sample_rate_hz", "sf", "bandwidth_hz")}

type _Files = dict[str, str]
"""The path of each file, and its name relative to the data set's directory."""


@register("dataset", "folder")
@dataclass(kw_only=True)
class DirectoryDataset(PreambleDataset):
    """Each file is one burst, an array of bursts, or a recording to extract preambles from.

    For recordings, `radio.sample_rate_hz` is the receiver's rate, and `keep` lists the flags
    (inverted, overlapped) that do not reject a preamble. With `label_by="address"`, the path is a
    recording or a directory of them, and each packet is labeled with its decoded address.
    """

    format: str | None = None
    center_hz: float | None = None
    channels_hz: list[float] | None = None
    keep: list[str] = field(default_factory=list)
    label_by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dataset.label_by", self.label_by, "address", None)
        if not isinstance(self.keep, list):
            raise ChirpmarkError(f"dataset.keep must be a list, such as [{self.keep}].")

    @property
    def read_options(self) -> ReadOptions:
        radio = {key: value for key, value in self.radio.items() if key != "symbols"}
        return ReadOptions(
            self.format, center_hz=self.center_hz, channels_hz=self.channels_hz, **radio
        )

    def has_address_labels(self) -> bool:
        return self.label_by == "address"

    def get_extraction_settings(self) -> ExtractionSettings:
        """The center frequency is the one that every device's first file has, if they agree."""
        centers_hz = set()
        with translate_messages(_CONFIG_KEYS):
            for path in self.get_paths("path"):
                for file, *_ in self._list_files(path, quiet=True).values():
                    if not file.lower().endswith(".npy"):
                        layout = read_layout(file, self.read_options)
                        capture_centers_hz = (capture.center_hz for capture in layout.captures)
                        centers_hz.add(layout.center_hz or next(capture_centers_hz, None))
        center_hz = centers_hz.pop() if len(centers_hz) == 1 else self.center_hz
        return ExtractionSettings(center_hz, self.channels_hz, self.keep)

    def files(self, path: Path) -> list[Path]:
        files = [Path(f) for files in self._list_files(path, quiet=True).values() for f in files]
        metadata_files = [file for file in files if file.suffix.lower() == ".sigmf-meta"]
        if path.is_file() and sigmf_file.has_sigmf_meta(path):
            files += path.parent.glob(f"{glob.escape(path.stem)}.sigmf-meta", case_sensitive=False)
        return files + list(filter(None, map(sigmf_file.find_data_file, metadata_files)))

    def read(self, path: Path) -> Iterator[Batch]:
        radio = None
        with translate_messages(_CONFIG_KEYS):
            for batch in readers.coalesce_batches(self._read_files(path)):
                if batch.radio != (radio := radio or batch.radio):
                    first, other = (f"{r} at {r.sample_rate_hz:g} Hz" for r in (radio, batch.radio))
                    label = str(batch.columns["label"][0])
                    raise create_mixed_radio_error(path, f"{first}, then {other} in {label!r}")
                yield batch

    def _list_files(self, path: Path, *, quiet: bool = False) -> dict[str | None, _Files]:
        """List each device's files. With `label_by`, all are listed under None."""
        filenames.require_path(path)

        def list_tree(directory: Path, prefix: str) -> _Files:
            files = filenames.list_sample_files(directory, bool(self.format), quiet=quiet)
            return {file: normalize_unicode(prefix + name) for file, name in files.items()}

        if self.label_by:
            files = list_tree(path, "") if path.is_dir() else {str(path): path.name}
            if not files:
                raise ChirpmarkError(f"{path} contains no recordings.")
            return {None: files}
        entries = filenames.list_directory(path) if path.is_dir() else []
        directories = [Path(entry) for entry in entries if entry.is_dir()]
        if len(directories) > limits.MAX_DEVICES:
            raise ChirpmarkError(f"{path} exceeds the limit of {limits.MAX_DEVICES:,} devices.")
        for entry in entries:
            if not entry.is_dir() and filenames.is_sample_file(entry.name):
                raise ChirpmarkError(
                    f"{entry.path} has no label, since it is directly in the data set's directory. "
                    "Move it into the directory of its device, or set dataset.label_by=address."
                )
        devices: dict[str | None, _Files] = {}
        for directory in directories:
            if files := list_tree(directory, f"{directory.name}/"):
                devices.setdefault(normalize_unicode(directory.name), {}).update(files)
            elif not quiet:
                logger.warning(f"Skipped {str(directory)!r}: it contains no sample files.")
        if not devices:
            raise ChirpmarkError(
                f"{path} must contain a directory of sample files for each device. For a "
                "recording of a whole network, set dataset.label_by=address."
            )
        return devices

    def _read_files(self, root: Path) -> Iterator[Batch]:
        """Yield each device's stored bursts, then the preambles of its recordings."""
        with ExitStack() as stack:
            spool = None
            for label, files in self._list_files(root).items():
                recordings = (
                    files if label is None else (yield from self._read_bursts(label, files))
                )
                if recordings:
                    spool = spool or stack.enter_context(BurstSpool())
                    yield from self._extract_preambles(root, label, recordings, spool)

    def _read_bursts(self, label: str, files: _Files) -> Generator[Batch, None, _Files]:
        """Yield the stored bursts among `files`, and return the recordings."""
        options, paths, names = self.read_options, list(files), list(files.values())
        rate_hz = SAMPLES_PER_CHIP * (options.bandwidth_hz or Radio().bandwidth_hz)
        default_radio = readers.parse_radio_config(self.radio | {"sample_rate_hz": rate_hz})
        is_preamble = default_radio.is_auto or not any(default_radio.symbols)
        recordings = {}
        for run, classified in classify_inputs(paths, options, default_radio):
            file, name = Path(paths[run.start]), names[run.start]
            if classified.kind is InputKind.RECORDING and is_preamble:
                recordings[paths[run.start]] = name
                continue
            if classified.kind is InputKind.BURST_ARRAY:
                array = npy.open_array(file)
                radio = readers.override_radio(default_radio, sample_rate_hz=options.sample_rate_hz)
                readers.require_length(file, array.shape[1], radio)
                batches = (batch for _, batch in readers.iter_array_bursts(array, name, radio))
            else:
                layout = classified.layout or read_layout(file, options)
                for warning in layout.warnings:
                    logger.warning(escape_control_characters(f"{file}: {warning}"))
                radio = readers.override_radio(default_radio, sample_rate_hz=layout.sample_rate_hz)
                readers.require_length(file, layout.n_samples, radio)
                batches = (
                    b for b in readers.iter_single_bursts(layout, paths[run], names[run], radio)
                )
            for batch in batches:
                if radio.is_auto:  # Every batch has the columns of those from recordings.
                    features = np.tile(measure_packet_features(None), (len(batch), 1))
                    batch = batch.with_columns(packet_features=features)
                yield batch.with_columns(label=np.full(len(batch), label))
        return recordings

    def _extract_preambles(
        self, root: Path, label: str | None, files: _Files, spool: BurstSpool
    ) -> Iterator[Batch]:
        """Yield the preambles of one device, or of every address if `label` is None."""
        options, reasons, counters = self.read_options, Counter[str](), CounterTracker()
        radio = Radio(symbols=self.radio.get("symbols") or Radio().symbols)
        features: dict[int, Array] = {}
        offsets = self.get_cfo_range(label or "")
        decode_options = PACKET_OPTIONS if radio.is_auto else None if label else DecodeOptions()
        extractors = [
            PacketExtractor(recording, options, radio.symbol_count, decode_options=decode_options)
            for recording in (open_recording(file, options) for file in files)
        ]
        for name, extractor in zip(files.values(), extractors, strict=True):
            for packet in iter_labeled_packets(extractor, label, self.keep, offsets):
                if packet.reason:
                    reasons[packet.reason] += 1
                    continue
                counters.add_packet(packet)
                first_sample = spool.add_packet(packet)
                if radio.is_auto:
                    features[first_sample] = measure_packet_features(packet.detection.decoded)
            spool.finish_recording(extractor, name, bool(offsets))
        bursts, rejections = spool.pop_bursts(), " ".join(format_rejections(reasons))
        subject = repr(label) if label else str(root)
        if not len(bursts):
            if label and not self.is_selected(root, label):
                return
            raise ChirpmarkError(
                f"The recordings of {subject} contain no usable preamble. "
                f"{rejections or diagnose_empty_recording(extractors[0])}"
                + " If each file is one burst, set dataset.radio to describe it."
                * bool(label)
            )
        reporter = EmptyRecordingReporter()
        for extractor in (extractor for extractor in extractors if not extractor.packet_count):
            reporter.report_recording(extractor)
        summary = f"{subject}: {len(bursts):,} preambles in {len(files):,} recording(s)."
        if clipped_count := bursts.has_flag("clipped").sum():
            summary += f" {clipped_count:,} are clipped, so lower the receiver's gain."
        logger.info(escape_control_characters(f"{summary} {rejections}".strip()))
        names, starts = bursts.get_recording_field("name"), bursts.table["start_sample"]
        sources = list(map(readers.format_packet_source, names, starts, strict=True))
        rows = [features[key] for key in bursts.table["first_sample"]] if features else []
        columns = {"packet_features": np.array(rows)} if rows else {}
        yield from self.iter_batches(
            root, bursts, sources.__getitem__, counters.interleaved, **columns
        )
