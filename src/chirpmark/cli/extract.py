"""`chirpmark extract`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chirpmark.cli import options as opt
from chirpmark.io.read_options import ReadOptions

if TYPE_CHECKING:
    from chirpmark.extraction.selection import LabeledPacket


@opt.add_read_options
def extract(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Recordings, directories of them, or - for a pipe."),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="OUT.h5", help="The burst file to append to."),
    ],
    options: ReadOptions,
    label: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The device. Default: the file's or directory's name."),
    ] = None,
    label_by: Annotated[
        str | None,
        typer.Option(metavar="address", help="Label each packet with its decoded address."),
    ] = None,
    symbols: Annotated[int, typer.Option(metavar="N", help="Up-chirps to store.")] = 8,
    offsets: opt.Offsets = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="FLAG,...", help="Also store inverted or overlapped preambles."),
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Detect the LoRa preambles in recordings, and store them for training."""
    from chirpmark.extraction.ingest import ExtractOptions, extract_preambles

    def print_packet(packet: LabeledPacket) -> None:
        metadata, reason = packet.detection.metadata, packet.reason
        line = opt.format_json_line(metadata.to_dict() | {"label": packet.label, "reason": reason})
        if not as_json:
            address = f"{packet.label or '-':8}  " if label_by else ""
            line = address + opt.format_packet_line(metadata, reason)
        print(line, flush=True)

    flags = keep.split(",") if keep else ()
    extract_options = ExtractOptions(label, label_by, symbols, flags, opt.parse_cfo_range(offsets))
    if not extract_preambles(files, output, options, extract_options, print_packet):
        raise typer.Exit(1)
