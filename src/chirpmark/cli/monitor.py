"""`chirpmark monitor`."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from chirpmark.cli import decode
from chirpmark.cli import options as opt
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import escape_control_characters, normalize_unicode
from chirpmark.io.read_options import ReadOptions

logger = logging.getLogger(__name__)


@opt.add_read_options
def monitor(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Recordings, stored bursts, directories, or - for a pipe."
        ),
    ],
    *,
    options: ReadOptions,
    state: Annotated[
        Path, typer.Option(metavar="FILE", help="Profiles and history. Created if it is missing.")
    ],
    address: Annotated[
        str | None, typer.Option(metavar="NAME", help="The address of packets that carry none.")
    ] = None,
    mqtt: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Publish to a broker: mqtt://HOST[:PORT][/PREFIX]."),
    ] = None,
    no_cfo: Annotated[
        bool, typer.Option("--no-cfo", help="Ignore the carrier frequency offset.")
    ] = False,
    status_interval: Annotated[
        float, typer.Option(metavar="S", min=0.1, max=1e6, help="Seconds between status lines.")
    ] = 600.0,
    implicit_length: decode.ImplicitLength = None,
    coding_rate: decode.CodingRate = None,
    no_crc: decode.NoCrc = False,
    protocol: decode.Protocol = None,
    symbols: opt.Symbols = None,
    as_json: opt.Json = False,
) -> None:
    """Verify that each packet comes from the radio that has been using its address."""
    from chirpmark.extraction.decoding import decode_inputs
    from chirpmark.extraction.packet_features import PACKET_OPTIONS
    from chirpmark.lora.packet import create_implicit_header
    from chirpmark.monitor.mqtt import Broker, MqttPublisher
    from chirpmark.monitor.stream import StreamMonitor
    from chirpmark.monitor.verifier import Verifier

    if address is not None and not address.strip():
        raise ChirpmarkError("--address is empty.")
    broker = None if mqtt is None else Broker.parse_url(mqtt)
    header = create_implicit_header(implicit_length, coding_rate, not no_crc)
    decode_options = replace(PACKET_OPTIONS, implicit_header=header, protocol=protocol)
    results = decode_inputs(inputs, options, decode_options, opt.parse_symbols(symbols))
    with ExitStack() as stack:
        verifier = stack.enter_context(Verifier(state, use_cfo=not no_cfo))
        assert verifier.store
        publisher = broker and stack.enter_context(MqttPublisher(broker, verifier.store))
        stream = StreamMonitor(verifier, address and normalize_unicode(address))
        stack.enter_context(stream.log_status(status_interval))
        for record in stream.iter_records(results):
            if publisher:
                publisher.publish_record(record)
            verifier.store.commit()
            print(opt.format_json_line(record) if as_json else format_record(record), flush=True)
    if not stream.counts.total():
        raise typer.Exit(1)
    logger.info(stream.format_status())


def format_record(record: dict[str, Any]) -> str:
    """Format a verified packet as one line of text."""
    position = (
        f"#{record['burst']}" if "burst" in record else f"@{record.get('start_sample', 0):.0f}"
    )
    parts = [
        record.get("time") or f"{record['file']} {position}",
        record["address"] or "-",
        record["status"] + " ALERT" * record["alert"],
        record["distance"] is not None and f"distance {record['distance']:.2f}",
        "sf" in record and "SF{sf}  SNR {snr_db:.0f} dB  CFO {cfo_hz:+.0f} Hz".format_map(record),
        record["reason"],
    ]
    return escape_control_characters("  ".join(part for part in parts if part))
