"""`chirpmark decode`."""

import logging
from collections import Counter
from contextlib import ExitStack
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chirpmark.cli import options as opt
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.read_options import ReadOptions

if TYPE_CHECKING:
    from chirpmark.extraction.decoding import DecodeResult
    from chirpmark.io.pcap import PcapWriter
    from chirpmark.io.sigmf_annotations import SigmfAnnotations

logger = logging.getLogger(__name__)

_MAX_REASONS = 6


def _create_option(flag: str, metavar: str | None, help: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Decoding")


ImplicitLength = Annotated[
    int | None,
    _create_option("--implicit-length", "BYTES", "Decode implicit headers, with this length."),
]
CodingRate = Annotated[
    str | None, _create_option("--coding-rate", "4/N", "With implicit headers. Default: 4/5.")
]
NoCrc = Annotated[bool, _create_option("--no-crc", None, "With implicit headers: there is no CRC.")]
Protocol = Annotated[
    str | None,
    _create_option("--protocol", "NAME", "lorawan or meshtastic, whatever the sync word is."),
]
Sigmf = Annotated[
    Path | None,
    typer.Option(metavar="FILE.sigmf-meta", help="Write annotations for inspectrum or IQEngine."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace existing output files.")]


@opt.add_read_options
def decode(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Recordings, stored bursts, directories, or - for a pipe."
        ),
    ],
    *,
    options: ReadOptions,
    pcap: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write intact packets for Wireshark.")
    ] = None,
    sigmf: Sigmf = None,
    force: Force = False,
    implicit_length: ImplicitLength = None,
    coding_rate: CodingRate = None,
    no_crc: NoCrc = False,
    protocol: Protocol = None,
    symbols: opt.Symbols = None,
    as_json: opt.Json = False,
) -> None:
    """Decode packets: their payloads, and their LoRaWAN or Meshtastic addresses."""
    from chirpmark.extraction.decoding import NO_HEADER, decode_inputs
    from chirpmark.io.pcap import PcapWriter, is_pcap_file
    from chirpmark.io.sigmf_annotations import annotate_recording
    from chirpmark.lora.packet import DecodeOptions, create_implicit_header

    header = create_implicit_header(implicit_length, coding_rate, not no_crc)
    decode_options = DecodeOptions(header, protocol)
    results = decode_inputs(inputs, options, decode_options, opt.parse_symbols(symbols))
    if pcap and pcap.is_file():
        if not is_pcap_file(pcap):
            raise ChirpmarkError(f"{pcap} exists and is not a pcap file. Use another name.")
        if not force:
            raise ChirpmarkError(f"{pcap} exists. Use another name, or set --force.")

    reasons, packet_count = Counter[str | None](), 0
    with ExitStack() as stack:
        annotations = sigmf and stack.enter_context(
            annotate_recording(sigmf, inputs, options, overwrite=force)
        )
        writer = None
        for result in results:
            reasons[result.reason] += 1
            if result.reason == NO_HEADER and reasons[NO_HEADER] == 1 and not packet_count:
                logger.warning(
                    "A packet has no valid PHY header. If it is not too weak or overlapped, its "
                    "header may be implicit: check --implicit-length, --coding-rate and --no-crc."
                )
            if result.packet is None:
                continue
            packet_count += 1
            line = opt.format_json_line(result.to_dict()) if as_json else format_result(result)
            print(line, flush=True)
            if annotations:
                _annotate_packet(annotations, result)
            if pcap and not result.reason:
                # Opened only now, so that a run that fails early replaces no file.
                writer = writer or PcapWriter(stack.enter_context(pcap.open("wb")))
                _write_pcap_record(writer, result)
        if pcap and not writer:
            PcapWriter(stack.enter_context(pcap.open("wb")))
    if reasons:
        counts = f"{reasons.total():,}; with a PHY header: {packet_count:,}"
        logger.info(f"Packets: {counts}; intact: {reasons.pop(None, 0):,}.")
        for reason, count in reasons.most_common(_MAX_REASONS):
            logger.info(f"Not intact, {count:,}: {reason}.")
    if not packet_count:
        raise typer.Exit(1)


def format_result(result: DecodeResult) -> str:
    """Format a decoded packet as one line of text."""
    assert result.packet is not None
    frame, link = result.packet.frame, result.packet.link
    parts = [
        opt.format_packet_line(result.metadata),
        f"CR {frame.header.coding_rate}",
        f"{frame.header.payload_length} bytes",
        result.reason or ("CRC ok" if frame.crc_ok else "no CRC"),
        link.protocol and f"{link.protocol} {link.message_type}",
        link.address,
        link.frame_counter is not None and f"FCnt {link.frame_counter}",
        frame.payload.hex(),
    ]
    return "  ".join(part for part in parts if part)


def _annotate_packet(annotations: SigmfAnnotations, result: DecodeResult) -> None:
    assert result.packet is not None and result.sample_rate_hz is not None
    metadata = result.metadata
    annotations.add_packet(
        start_sample=metadata.start_sample,
        duration_s=(result.packet.end_sample - metadata.start_sample) / result.sample_rate_hz,
        offset_hz=metadata.offset_hz,
        bandwidth_hz=metadata.bandwidth_hz,
        label=result.packet.link.address or f"LoRa SF{metadata.sf}",
        comment=format_result(result),
    )


def _write_pcap_record(writer: PcapWriter, result: DecodeResult) -> None:
    assert result.packet is not None and result.sample_rate_hz is not None
    from chirpmark.lora.link import PROTOCOL_SYNC_WORDS

    metadata, packet = result.metadata, result.packet
    carrier_hz = 0.0 if result.center_hz is None else result.center_hz + metadata.offset_hz
    elapsed_s = metadata.start_sample / result.sample_rate_hz
    writer.write_packet(
        packet.frame.payload,
        time_s=metadata.time_s if isfinite(metadata.time_s) else elapsed_s,
        # A channel may be specified as an offset from the center, which is not a frequency.
        frequency_hz=metadata.channel_hz
        if metadata.channel_hz > result.sample_rate_hz
        else carrier_hz,
        bandwidth_hz=metadata.bandwidth_hz,
        sf=metadata.sf,
        snr_db=metadata.snr_db,
        # Wireshark selects the dissector by the sync word.
        sync_word=PROTOCOL_SYNC_WORDS.get(packet.link.protocol or "", packet.sync_word or 0),
    )
