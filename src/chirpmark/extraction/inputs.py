"""Reading any supported input as bursts for a trained model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.text import normalize_unicode
from chirpmark.core.types import Batch, Radio
from chirpmark.dsp.detect.settings import DEFAULT_BANDWIDTHS_HZ
from chirpmark.extraction.channels import ChannelMap
from chirpmark.extraction.diagnostics import EmptyRecordingReporter
from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.extraction.metadata import PacketMetadata
from chirpmark.extraction.packet_features import PACKET_OPTIONS, measure_packet_features
from chirpmark.io import burst_readers, npy
from chirpmark.io.burst_file import create_preamble_radio, get_row_radio, open_burst_file
from chirpmark.io.dispatch import ClassifiedInput, InputKind, classify_input, classify_inputs
from chirpmark.io.filenames import InputFile, list_inputs
from chirpmark.io.read_options import ExtractionSettings, ReadOptions
from chirpmark.io.recordings import open_recording
from chirpmark.io.shen_file import open_shen_file

type _Classified = tuple[Sequence[InputFile], ClassifiedInput]

HELTEC = Radio(7, 250e3, 250e3, (41, 9, 125, 13, 109, 97, 93, 41))
"""The settings in conf/dataset/heltec.yaml. The data set's files have no metadata."""


@dataclass(frozen=True)
class InputChunk:
    """Bursts with a `PacketMetadata` for each, or one rejected burst with its `reason`.

    `batch` has the bursts' own radio settings, and the columns `source` and `removed_hz`.
    """

    metadata: list[PacketMetadata]
    batch: Batch | None
    reason: str | None = None


def read_inputs(
    paths: Sequence[str],
    options: ReadOptions,
    radio: Radio,
    trained: ExtractionSettings | None = None,
) -> Iterator[InputChunk]:
    """Read recordings, "-", files of bursts and directories of them, in order.

    `radio` is the model's: it distinguishes a single burst from a recording, and sets the number
    of up-chirps to extract. `trained` applies where neither `options` nor a file's header does.
    Stored bursts are yielded in chunks, and packets as they are found.
    """
    files = list_inputs(paths, any_extension=bool(options.format))
    return read_input_files(files, options, radio, trained)


def read_input_files(
    files: Sequence[InputFile],
    options: ReadOptions,
    model_radio: Radio,
    trained: ExtractionSettings | None = None,
) -> Iterator[InputChunk]:
    """`read_inputs` for files that are already listed."""
    reporter, trained = EmptyRecordingReporter(), trained or ExtractionSettings()
    radio = burst_readers.override_radio(model_radio, options.sf, options.bandwidth_hz)
    runs = classify_inputs([file.path for file in files], options, model_radio)
    inputs = ((files[run], classified) for run, classified in runs)
    for kind, group in groupby(inputs, lambda item: item[1].kind):
        if kind is InputKind.SINGLE_BURST:
            yield from _read_single_bursts(group, radio)
            continue
        for (file,), classified in group:
            if kind is InputKind.BURST_FILE:
                yield from _read_burst_file(file, model_radio, trained)
            elif kind in (InputKind.BURST_ARRAY, InputKind.SHEN_FILE):
                read_rows = _read_array if kind is InputKind.BURST_ARRAY else _read_shen_file
                rate_hz = options.sample_rate_hz
                yield from read_rows(file, burst_readers.override_radio(radio, None, None, rate_hz))
            else:
                yield from _read_recording(file, classified, options, radio, trained, reporter)


def infer_radio(file: InputFile, options: ReadOptions, symbols: tuple[int, ...] | None) -> Radio:
    """Return the Heltec settings if the options and the burst length match, else the paper's."""
    # Without the specified sample rate, at which a wideband burst could exceed the length limit.
    radio = burst_readers.override_radio(Radio(), options.sf, options.bandwidth_hz, symbols=symbols)
    classified = classify_input(file.path, options, radio)
    length = classified.layout and classified.layout.n_samples
    if classified.kind is InputKind.BURST_ARRAY:
        length = npy.open_array(Path(file.path)).shape[1]
    specified = (options.sf, options.bandwidth_hz, options.sample_rate_hz, symbols)
    expected = (HELTEC.sf, HELTEC.bandwidth_hz, HELTEC.sample_rate_hz, HELTEC.symbols)
    is_compatible = all(a in (None, b) for a, b in zip(specified, expected, strict=True))
    return HELTEC if is_compatible and length == HELTEC.burst_samples else radio


def _read_single_bursts(inputs: Iterable[_Classified], radio: Radio) -> Iterator[InputChunk]:
    metadata: list[PacketMetadata] = []

    def iter_batches() -> Iterator[Batch]:
        for files, classified in inputs:
            layout = classified.layout
            assert layout is not None
            paths, names = [file.path for file in files], [file.name for file in files]
            metadata.extend(PacketMetadata(normalize_unicode(path)) for path in paths)
            file_radio = burst_readers.override_radio(radio, sample_rate_hz=layout.sample_rate_hz)
            yield from burst_readers.iter_single_bursts(layout, paths, names, file_radio)

    for batch in burst_readers.coalesce_batches(iter_batches()):
        yield InputChunk(metadata[: len(batch)], batch)
        del metadata[: len(batch)]


def _read_recording(
    file: InputFile,
    classified: ClassifiedInput,
    options: ReadOptions,
    radio: Radio,
    trained: ExtractionSettings,
    reporter: EmptyRecordingReporter,
) -> Iterator[InputChunk]:
    rejected, layout = None, classified.layout
    if layout and classified.kind is InputKind.SHORT_FILE:
        radio = burst_readers.override_radio(radio, sample_rate_hz=layout.sample_rate_hz)
        mismatch = burst_readers.get_length_mismatch(layout.n_samples, radio)
        rejected = InputChunk([PacketMetadata(normalize_unicode(file.path))], None, mismatch)
        # Too short for the model's packets, it may still contain shorter ones.
        shortest = Radio(options.sf or 7, options.bandwidth_hz or 500e3, 2e6, (0,))
        if not (layout.sample_rate_hz and burst_readers.exceeds_burst_length(layout, shortest)):
            yield rejected
            return
    if radio.bandwidth_hz not in DEFAULT_BANDWIDTHS_HZ:
        options = replace(options, bandwidth_hz=radio.bandwidth_hz)
    recording = open_recording(file.path, options)
    decode_options = PACKET_OPTIONS if radio.is_auto else None
    extractor = PacketExtractor(
        recording, options, radio.symbol_count, trained=trained, decode_options=decode_options
    )
    for detection in extractor:
        metadata = detection.metadata
        if reason := detection.get_rejection_reason(keep=["overlapped", *trained.keep]):
            yield InputChunk([metadata], None, reason)
            continue
        batch = burst_readers.create_burst_batch(
            np.array([detection.packet.samples]),
            create_preamble_radio(metadata.sf, metadata.bandwidth_hz, extractor.n_symbols),
            [burst_readers.format_packet_source(file.name, metadata.start_sample)],
            metadata.cfo_hz,
        )
        if radio.is_auto:
            batch = batch.with_columns(
                packet_features=measure_packet_features(detection.decoded)[None]
            )
        yield InputChunk([metadata], batch)
    if not extractor.packet_count and rejected:
        yield rejected
    elif not extractor.packet_count:
        reporter.report_recording(extractor)


def _read_burst_file(
    file: InputFile, model_radio: Radio, trained: ExtractionSettings
) -> Iterator[InputChunk]:
    path = normalize_unicode(file.path)
    format_source = partial(burst_readers.format_row_source, file.name)
    with open_burst_file(Path(file.path)) as bursts:
        # Bursts that were extracted without channels get the model's frequency reference.
        table, centers_hz = bursts.table, bursts.get_recording_field("center_hz")
        channels = ChannelMap(trained=trained)
        for row in np.flatnonzero(np.isnan(table["channel_hz"])) if channels.has_reference else ():
            cfo_and_channel = channels.locate_carrier(table["offset_hz"][row], centers_hz[row])
            table["cfo_hz"][row], table["channel_hz"][row] = cfo_and_channel
        settings = bursts.table[["sf", "bandwidth_hz", "n_symbols"]].tolist()
        for _, group in groupby(range(len(bursts)), settings.__getitem__):
            rows = np.array(list(group))
            radio = get_row_radio(bursts.table[rows[0]], model_radio.symbol_count)
            chunks = burst_readers.iter_extracted_bursts(bursts, rows, radio, format_source)
            for chunk, batch in chunks:
                metadata = [PacketMetadata.from_row(bursts.table[i], path, int(i)) for i in chunk]
                yield InputChunk(metadata, batch)


def _read_array(file: InputFile, radio: Radio) -> Iterator[InputChunk]:
    array = npy.open_array(Path(file.path))
    chunks = burst_readers.iter_array_bursts(array, file.name, radio)
    return _index_rows(file, chunks, array.shape, radio)


def _read_shen_file(file: InputFile, radio: Radio) -> Iterator[InputChunk]:
    shen = open_shen_file(Path(file.path))
    if radio.burst_samples != shen.burst_samples == Radio().burst_samples:
        radio = Radio()
    chunks = (
        (rows, burst_readers.create_shen_batch(shen, file.name, rows, bursts, radio))
        for rows, bursts in shen.iter_bursts(np.arange(len(shen.labels)))
    )
    return _index_rows(file, chunks, (len(shen.labels), shen.burst_samples), radio)


def _index_rows(
    file: InputFile, chunks: Iterable[tuple[Array, Batch]], shape: tuple[int, ...], radio: Radio
) -> Iterator[InputChunk]:
    """Attach row indices to `chunks`, or reject every row if its length does not match `radio`."""
    path = normalize_unicode(file.path)
    if mismatch := burst_readers.get_length_mismatch(shape[1], radio):
        return (InputChunk([PacketMetadata(path, row)], None, mismatch) for row in range(shape[0]))
    return (InputChunk([PacketMetadata(path, int(i)) for i in rows], b) for rows, b in chunks)
