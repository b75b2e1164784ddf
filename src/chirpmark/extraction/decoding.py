"""Decoding of any supported input: recordings, pipes and stored bursts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array, split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_int
from chirpmark.dsp.alignment.estimation import estimate_alignment
from chirpmark.extraction.diagnostics import EmptyRecordingReporter
from chirpmark.extraction.extractor import Detection, PacketExtractor
from chirpmark.extraction.inputs import InputChunk, infer_radio, read_input_files
from chirpmark.extraction.metadata import PacketMetadata
from chirpmark.io.dispatch import InputKind, classify_input
from chirpmark.io.filenames import InputFile, list_inputs
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import Recording, open_recording
from chirpmark.io.samples import CHUNK_SAMPLES
from chirpmark.lora.bursts import demodulate_bursts
from chirpmark.lora.coding import FIRST_BLOCK_SYMBOLS
from chirpmark.lora.packet import DecodedPacket, DecodeOptions, create_implicit_header
from chirpmark.lora.preamble import SFD_SYMBOLS, SYNC_SYMBOLS

NO_SFD = "no start-of-frame delimiter follows the preamble"
NO_HEADER = "no valid PHY header was received"
PREAMBLE_ONLY = "the stored burst holds only a preamble"
TRUNCATED = "the samples end before the packet does"
CRC_MISMATCH = "the CRC does not match"

type _Path = str | os.PathLike[str]


@dataclass(frozen=True)
class DecodeResult:
    """A detected packet or a stored burst, and what was decoded from it.

    Attributes
    ----------
    metadata : PacketMetadata
    packet : DecodedPacket or None
        None without a valid PHY header.
    reason : str or None
        Why the payload is missing, incomplete or corrupt.
    center_hz : float or None
        The receiver's center frequency during the packet.
    sample_rate_hz : float or None
    burst : Batch or None
        The one stored burst, if the input is not a recording.
    """

    metadata: PacketMetadata
    packet: DecodedPacket | None
    reason: str | None
    center_hz: float | None = None
    sample_rate_hz: float | None = None
    burst: Batch | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that `chirpmark decode --json` prints."""
        decoded = self.packet.to_dict() if self.packet else {}
        return self.metadata.to_dict(detailed=True) | decoded | {"reason": self.reason}


def decode(
    source: Array | _Path | Sequence[_Path],
    *,
    implicit_length: int | None = None,
    coding_rate: str | None = None,
    has_crc: bool = True,
    protocol: str | None = None,
    samples_per_chip: int | None = 2,
    n_symbols: int | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Decode LoRa packets, and yield each as soon as it and those before it have ended.

    Parameters
    ----------
    source : complex array, path or list of paths
        An array is a recording of shape (sample,). A path names a recording, a pipe ("-" for
        standard input), stored bursts, or a directory of them.
    implicit_length : int, optional
        The payload length in bytes, for packets with an implicit header.
    coding_rate : {"4/5", "4/6", "4/7", "4/8"}, optional
        With `implicit_length`. The default is "4/5".
    has_crc : bool, default=True
        With `implicit_length`.
    protocol : {"lorawan", "meshtastic"}, optional
        Parse every payload as this protocol. By default, the sync word selects it.
    samples_per_chip : {1, 2, 4, 8, None}, default=2
        The rate of each packet's `samples`. None omits them.
    n_symbols : int, optional
        The length of a stored burst in symbols, if it is not 8.
    **options
        Metadata that the input lacks: `format`, `sample_rate_hz`, `center_hz`, `sf`,
        `bandwidth_hz` and `channels_hz`.

    Yields
    ------
    dict
        For each packet with a valid PHY header, the keys of `chirpmark decode --json`, and:

        - `payload`: bytes.
        - `symbols`: int array (symbol,), the cyclic shifts after the down-chirps, error-corrected.
        - `samples`: complex64 (symbol, 2^sf * samples_per_chip), those symbols without delay, clock
          error or CFO. None for a stored burst.

    Examples
    --------
    >>> for packet in chirpmark.decode("recording.cu8", sample_rate_hz=2.4e6):
    ...     print(packet["address"], packet["payload"])
    """
    read_options = ReadOptions(**options)
    header = create_implicit_header(implicit_length, coding_rate, has_crc)
    decode_options = DecodeOptions(header, protocol, samples_per_chip)
    if isinstance(source, np.ndarray):
        recording = _wrap_array(source, read_options)
        extractor = PacketExtractor(recording, read_options, 0, decode_options=decode_options)
        results = _iter_results(extractor)
    else:
        if n_symbols is not None:
            require_int("`n_symbols`", n_symbols, 1, limits.MAX_SYMBOLS)
        symbols = (0,) * n_symbols if n_symbols else None
        paths = [source] if isinstance(source, str | os.PathLike) else source
        results = decode_inputs(
            [os.fspath(path) for path in paths], read_options, decode_options, symbols
        )
    return (result.to_dict() | _get_arrays(result.packet) for result in results if result.packet)


def decode_inputs(
    paths: Sequence[str],
    options: ReadOptions,
    decode_options: DecodeOptions,
    symbols: tuple[int, ...] | None = None,
) -> Iterator[DecodeResult]:
    """Return an iterator over every packet and stored burst in `paths`, decodable or not.

    The length of `symbols` is that of a stored burst.
    """
    files = list_inputs(paths, any_extension=bool(options.format))
    groups = groupby(files, partial(_find_burst_radio, options=options, symbols=symbols))
    return _decode_groups(groups, options, decode_options)


def _find_burst_radio(
    file: InputFile, options: ReadOptions, symbols: tuple[int, ...] | None
) -> Radio | None:
    """Return the settings of a file of stored bursts, or None for a recording."""
    radio = infer_radio(file, options, symbols)
    classified = classify_input(file.path, options, radio)
    if classified.kind is InputKind.SHORT_FILE and classified.layout:
        return None if classified.layout.sample_rate_hz else radio
    return None if classified.kind is InputKind.RECORDING else radio


def _decode_groups(
    groups: Iterable[tuple[Radio | None, Iterable[InputFile]]],
    options: ReadOptions,
    decode_options: DecodeOptions,
) -> Iterator[DecodeResult]:
    reporter = EmptyRecordingReporter()
    for radio, files in groups:
        if radio:
            for chunk in read_input_files(list(files), options, radio):
                yield from _decode_bursts(chunk, decode_options)
            continue
        for file in files:
            recording = open_recording(file.path, options)
            extractor = PacketExtractor(recording, options, 0, decode_options=decode_options)
            yield from _iter_results(extractor)
            if not extractor.packet_count:
                reporter.report_recording(extractor)


def _iter_results(extractor: PacketExtractor) -> Iterator[DecodeResult]:
    for detection in extractor:
        metadata, packet = detection.metadata, detection.decoded
        reason = _get_reason(packet) if packet else _explain_missing_header(detection, extractor)
        center_hz = None if np.isnan(metadata.center_hz) else metadata.center_hz
        yield DecodeResult(metadata, packet, reason, center_hz, extractor.recording.sample_rate_hz)


def _decode_bursts(chunk: InputChunk, options: DecodeOptions) -> Iterator[DecodeResult]:
    if chunk.batch is None:
        yield DecodeResult(chunk.metadata[0], None, chunk.reason)
        return
    batch = chunk.batch
    # A burst file has metadata, and `extract` stores only preambles in it.
    if chunk.metadata[0].sf:
        for row, metadata in enumerate(chunk.metadata):
            yield DecodeResult(metadata, None, PREAMBLE_ONLY, burst=batch[row : row + 1])
        return
    result = demodulate_bursts(np.asarray(batch.data), batch.radio, options.implicit_header)
    for row, (metadata, frame) in enumerate(zip(chunk.metadata, result.frames, strict=True)):
        burst, symbols = batch[row : row + 1], result.symbols[row].tolist()
        if frame is None:
            is_preamble = result.is_valid[row] and not any(symbols)
            reason = PREAMBLE_ONLY if is_preamble else NO_HEADER
            yield DecodeResult(metadata, None, reason, burst=burst)
            continue
        radio = replace(batch.radio, symbols=symbols)
        metadata = _measure_burst(metadata, burst.data, radio)
        link = options.parse_link_header(frame, None)
        packet = DecodedPacket(frame, link, None, metadata.cfo_hz, None, radio.burst_samples)
        yield DecodeResult(metadata, packet, _get_reason(packet), None, radio.sample_rate_hz, burst)


def _measure_burst(metadata: PacketMetadata, burst: Array, radio: Radio) -> PacketMetadata:
    """Add the settings, delay, CFO and SNR of `burst`, which has shape (1, sample)."""
    alignment = estimate_alignment(burst, radio)
    estimates = [alignment.delay_samples[0], alignment.cfo_hz[0], alignment.snr_db[0]]
    start_sample, cfo_hz, snr_db = np.nan_to_num(estimates).tolist()
    return replace(
        metadata,
        start_sample=start_sample,
        sf=radio.sf,
        bandwidth_hz=radio.bandwidth_hz,
        offset_hz=cfo_hz,
        cfo_hz=cfo_hz,
        snr_db=snr_db,
    )


def _explain_missing_header(detection: Detection, extractor: PacketExtractor) -> str:
    packet = detection.packet
    symbol_samples = 2**packet.sf * extractor.recording.sample_rate_hz / packet.bandwidth_hz
    symbol_count = packet.n_upchirps + SYNC_SYMBOLS + SFD_SYMBOLS + FIRST_BLOCK_SYMBOLS
    if packet.start_sample + symbol_count * symbol_samples > extractor.sample_count:
        return TRUNCATED
    return NO_SFD if packet.sfd_sample is None else NO_HEADER


def _get_reason(packet: DecodedPacket) -> str | None:
    if packet.frame.is_truncated:
        return TRUNCATED
    return CRC_MISMATCH if packet.frame.crc_ok is False else None


def _wrap_array(samples: Array, options: ReadOptions) -> Recording:
    if samples.ndim != 1 or samples.dtype.kind != "c" or options.sample_rate_hz is None:
        raise ChirpmarkError(
            "An array must be complex with shape (sample,), and requires `sample_rate_hz`; got "
            f"{samples.dtype} {samples.shape} and `sample_rate_hz={options.sample_rate_hz}`."
        )
    chunks = split_chunks(samples, CHUNK_SAMPLES)
    return Recording(
        name="array",
        sample_rate_hz=options.sample_rate_hz,
        iter_chunks=lambda: (np.ascontiguousarray(chunk, np.complex64) for chunk in chunks),
        center_hz=options.center_hz,
        n_samples=len(samples),
    )


def _get_arrays(packet: DecodedPacket) -> dict[str, Any]:
    frame = packet.frame
    samples = packet.aligned and packet.aligned.samples[-len(frame.symbols) :]
    return {"payload": frame.payload, "symbols": frame.symbols, "samples": samples}
