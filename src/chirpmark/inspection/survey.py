"""Summary statistics of a recording or a data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label
from chirpmark.core.progress import track_progress
from chirpmark.core.text import get_natural_sort_key, normalize_unicode
from chirpmark.core.types import Radio
from chirpmark.extraction.cfo_clusters import RASTER_HZ, find_label_clusters, format_clusters
from chirpmark.extraction.channels import fit_channel_plan, remove_channel_offsets
from chirpmark.extraction.diagnostics import diagnose_empty_recording
from chirpmark.extraction.extractor import REJECTION_REASONS, PacketExtractor
from chirpmark.extraction.inputs import InputChunk, infer_radio, read_input_files
from chirpmark.extraction.metadata import PacketMetadata
from chirpmark.extraction.selection import format_rejections
from chirpmark.extraction.waterfall import Waterfall
from chirpmark.io.burst_file import is_burst_file, open_burst_file
from chirpmark.io.burst_readers import format_setting_counts
from chirpmark.io.dispatch import InputKind, classify_input
from chirpmark.io.filenames import InputFile, format_source_name, is_hdf5, list_inputs
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import Recording, open_recording
from chirpmark.io.shen_file import open_shen_file

type PacketCallback = Callable[[PacketMetadata, str | None], None]

_MEASUREMENTS = ("cfo_hz", "snr_db", "power_db")


@dataclass(frozen=True)
class RecordingSurvey:
    """`packets` pairs each packet with its rejection reason or None."""

    recording: Recording
    waterfall: Waterfall
    packets: list[tuple[PacketMetadata, str | None]]
    summary: list[str]

    @property
    def is_empty(self) -> bool:
        return not self.packets


@dataclass(frozen=True)
class DeviceStatistics:
    """`measurements` has a row of CFO, SNR and power for each usable burst, NaN where unknown."""

    label: str
    burst_count: int
    measurements: Array

    def get_values(self, name: str) -> Array:
        column = self.measurements[:, _MEASUREMENTS.index(name)]
        return np.asarray(column[np.isfinite(column)])

    def to_dict(self) -> dict[str, Any]:
        """Return counts and medians. The spread is from the 5th to the 95th percentile."""
        result = {"label": self.label, "bursts": self.burst_count, "usable": len(self.measurements)}
        for name in _MEASUREMENTS:
            values = self.get_values(name)
            result[name] = round(float(np.median(values)), 1) if len(values) else None
        cfo_hz = self.get_values("cfo_hz")
        spread_hz = round(float(np.ptp(np.percentile(cfo_hz, [5, 95]))), 1) if len(cfo_hz) else None
        return result | {"cfo_spread_hz": spread_hz}


@dataclass(frozen=True)
class DatasetSurvey:
    name: str
    devices: list[DeviceStatistics]
    summary: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(device.burst_count for device in self.devices)


def survey_input(
    path: str, options: ReadOptions, symbols: tuple[int, ...] | None, on_packet: PacketCallback
) -> RecordingSurvey | DatasetSurvey:
    """Read all of `path`. For a single recording, `on_packet` is called as each packet is found."""
    files = list_inputs([path], any_extension=bool(options.format))
    radio = infer_radio(files[0], options, symbols)
    if path != "-" and Path(path).is_dir():
        return _survey_dataset(path, files, options, radio)
    match classify_input(path, options, radio).kind:
        case InputKind.BURST_FILE:
            return _survey_burst_file(Path(path))
        case InputKind.RECORDING | InputKind.SHORT_FILE:
            return _survey_recording(path, options, radio.symbol_count, on_packet)
    return _survey_dataset(path, files, options, radio)


def _survey_recording(
    path: str, options: ReadOptions, n_symbols: int, on_packet: PacketCallback
) -> RecordingSurvey:
    recording = open_recording(path, options)
    waterfall, packets = Waterfall(recording.n_samples), []
    extractor = PacketExtractor(recording, options, n_symbols)
    # Set afterward, since a diagnosis rereads the original and must not add to the waterfall.
    extractor.recording = waterfall.wrap_recording(recording)
    for detection in extractor:
        packets.append((detection.metadata, detection.get_rejection_reason()))
        on_packet(*packets[-1])
    rate_hz, center_hz = recording.sample_rate_hz, recording.center_hz
    contents = (
        f"{format_source_name(recording.name)}: {extractor.sample_count / rate_hz:.4g} s, "
        f"{extractor.sample_count:,} {recording.sample_format} samples at {rate_hz / 1e6:.9g} MS/s"
        + ("." if center_hz is None else f", centered on {center_hz / 1e6:.9g} MHz.")
    )
    settings = format_setting_counts((packet.sf, packet.bandwidth_hz) for packet, _ in packets)
    counts = f"Packets: {settings}; {sum(not reason for _, reason in packets)} usable."
    summary = [contents, counts if packets else diagnose_empty_recording(extractor)]
    summary += format_rejections(Counter(reason for _, reason in packets if reason))
    return RecordingSurvey(recording, waterfall, packets, summary)


def _survey_burst_file(path: Path) -> DatasetSurvey:
    with open_burst_file(path) as bursts:
        table, groups = bursts.table, bursts.group_rows_by_label()
    values = np.column_stack([table["cfo_hz"], table["snr_db"], np.full(len(table), np.nan)])
    name = normalize_unicode(str(path))
    recording_count = len({recording.digest for recording in bursts.recordings})
    summary = [
        f"{name}: a burst file. Devices: {len(groups)}. Recordings: {recording_count}. "
        f"Preambles: {format_setting_counts(table[['sf', 'bandwidth_hz']].tolist())}."
    ]
    for label, rows in groups.items():
        if clusters := find_label_clusters(bursts[rows]):
            summary.append(format_clusters(label, clusters))
    devices = [DeviceStatistics(label, len(rows), values[rows]) for label, rows in groups.items()]
    return _create_dataset_survey(name, devices, summary)


def _survey_dataset(
    path: str, files: list[InputFile], options: ReadOptions, radio: Radio
) -> DatasetSurvey:
    # A device whose recordings contain no packet is listed too.
    counts = Counter({file.label: 0 for file in files if not is_hdf5(Path(file.path))})
    usable = defaultdict[str, list[Array]](lambda: [np.empty((0, len(_MEASUREMENTS)))])
    radios, reason_counts = Counter[Radio](), Counter[str]()
    with track_progress("Measuring", None) as advance:
        for labels, chunk in _iter_labeled_chunks(files, options, radio):
            measurements, reasons = _measure_chunk(chunk)
            reason_counts.update(filter(None, reasons.tolist()))
            if chunk.batch is not None:
                radios[chunk.batch.radio] += len(labels)
            for label, rows in group_rows_by_label(labels).items():
                counts[label] += len(rows)
                usable[label].append(measurements[rows[reasons[rows] == ""]])
            advance(len(labels))

    name = normalize_unicode(path)
    summary = [f"{name}: Devices: {len(counts)}. Bursts: {counts.total():,}."]
    for radio, count in radios.most_common():
        summary.append(f"Read {count:,} as {radio}, at {radio.sample_rate_hz / 1e6:.9g} MS/s.")
    summary += format_rejections(reason_counts, max_reasons=5)
    if 2 * reason_counts.total() > counts.total():
        summary.append("Describe a burst with `sf`, `bandwidth_hz`, `sample_rate_hz`, `n_symbols`.")
    devices = [
        DeviceStatistics(label, counts[label], np.concatenate(usable[label]))
        for label in sorted(counts, key=get_natural_sort_key)
    ]
    return _create_dataset_survey(name, devices, summary)


def _create_dataset_survey(
    name: str, devices: list[DeviceStatistics], summary: list[str]
) -> DatasetSurvey:
    """If a device hops, refer all CFOs to their channels: their spread would hide any drift."""
    series = [device.get_values("cfo_hz") for device in devices]
    if any(len(cfo_hz) and np.ptp(cfo_hz) > RASTER_HZ for cfo_hz in series):
        all_hz = np.concatenate(series)
        plan = fit_channel_plan(all_hz, np.repeat(np.arange(len(series)), list(map(len, series))))
        shift_hz = RASTER_HZ * np.round(np.median(remove_channel_offsets(all_hz, plan)) / RASTER_HZ)
        for device in devices:
            cfo_hz = device.measurements[:, _MEASUREMENTS.index("cfo_hz")]
            cfo_hz[:] = remove_channel_offsets(cfo_hz, plan) - shift_hz
        summary.append(f"The packets hop, so CFOs are from {len(plan)} estimated channels.")
    return DatasetSurvey(name, devices, summary)


def _iter_labeled_chunks(
    files: list[InputFile], options: ReadOptions, radio: Radio
) -> Iterator[tuple[Array, InputChunk]]:
    """Yield each chunk with its labels: an HDF5 file's own, or else the input's default label."""
    file_labels: dict[Any, Any] = {normalize_unicode(f.path): _read_labels(f) for f in files}
    for chunk in read_input_files(files, options, radio):
        pairs = [(file_labels[metadata.file], metadata.burst) for metadata in chunk.metadata]
        labels = [source if isinstance(source, str) else source[row] for source, row in pairs]
        yield np.array(labels, str), chunk


def _read_labels(file: InputFile) -> str | Array:
    if not is_hdf5(path := Path(file.path)):
        return file.label
    if not is_burst_file(path):
        return open_shen_file(path).labels
    with open_burst_file(path) as bursts:
        return bursts.get_recording_field("label")


def _measure_chunk(chunk: InputChunk) -> tuple[Array, Array]:
    """Return each burst's `_MEASUREMENTS`, and its rejection reason or an empty string."""
    from chirpmark.stages.align import Align

    if chunk.batch is None:
        return np.full((1, len(_MEASUREMENTS)), np.nan), np.array([chunk.reason])
    columns = Align().transform(chunk.batch).columns
    is_overlapped = ["overlapped" in metadata.flags for metadata in chunk.metadata]
    reasons = np.where(is_overlapped, REJECTION_REASONS["overlapped"], columns["reason"])
    return np.column_stack([columns[name] for name in _MEASUREMENTS]), reasons
