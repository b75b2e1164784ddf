"""The options and output formats shared by the commands that read recordings."""

import functools
import inspect
import json
import re
from annotationlib import Format as AnnotationFormat
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.limits import MAX_SYMBOLS
from chirpmark.core.text import escape_control_characters
from chirpmark.io.pipe import drain_pipes
from chirpmark.io.read_options import ReadOptions, rename_parameters, translate_messages

if TYPE_CHECKING:
    from chirpmark.extraction.cfo_clusters import CfoRange
    from chirpmark.extraction.metadata import PacketMetadata

_NUMBER = re.compile(
    r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?([kmg]?)(?:hz|sps|s/s)?", re.IGNORECASE
)
_SCALES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9}
# The flag, metavar and help of each field of `ReadOptions`.
_READ_OPTIONS = {
    "format": ("--format", "TYPE", "cu8 (rtl_sdr), cs8 (hackrf_transfer), cs16 (UHD) or cf32."),
    "sample_rate_hz": ("--sample-rate", "HZ", "The sample rate, such as 2.4M."),
    "center_hz": ("--center", "HZ", "The receiver's center frequency, such as 868.3M."),
    "sf": ("--sf", "N", "Search only for this spreading factor."),
    "bandwidth_hz": ("--bandwidth", "HZ", "Search only for this bandwidth, such as 125k."),
    "channels_hz": ("--channels", "HZ,...", "Search only these channels, such as 868.1M,868.3M."),
}
_FLAGS = {name: flag for name, (flag, _, _) in _READ_OPTIONS.items()}
_FLAGS |= {"n_symbols": "--symbols", "has_crc": "--no-crc"}
_INPUT_PARAMETERS = ("inputs", "files", "file")

Offsets = Annotated[
    str | None,
    typer.Option(
        metavar="LOW:HIGH|all",
        help="Use only packets whose CFO is in this range, such as -19k:-17k. "
        "With all, use them even if they form separate clusters.",
    ),
]
Symbols = Annotated[
    str | None,
    typer.Option(metavar="N|A,B,...", help="A burst's up-chirp count (8), or its symbols."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON Lines on standard output.")]


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose a command's `options: ReadOptions` parameter as one flag for each field.

    While the command runs, parameters that errors and log records quote are shown as flags, and
    `drain_pipes` applies to its `inputs`, `files` or `file` argument.
    """

    @functools.wraps(command, assigned=("__module__", "__name__", "__doc__"))
    def run_command(**arguments: Any) -> None:
        paths = next(arguments[name] for name in _INPUT_PARAMETERS if name in arguments)
        exit_request = None
        with (
            translate_messages(flags | _FLAGS),
            drain_pipes([paths] if isinstance(paths, str) else paths),
        ):
            options = parse_read_options(*(arguments.pop(name) for name in _READ_OPTIONS))
            try:
                command(**arguments, options=options)
            except typer.Exit as request:  # The status of a signal takes precedence.
                exit_request = request
        if exit_request:
            raise exit_request

    signature = inspect.signature(command, annotation_format=AnnotationFormat.FORWARDREF)
    parameters = [p for p in signature.parameters.values() if p.name != "options"]
    flags = {p.name: f"--{p.name.replace('_', '-')}" for p in parameters}
    for name, (flag, metavar, help) in _READ_OPTIONS.items():
        option = typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Recording")
        value_type = int if name == "sf" else str
        annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def format_flags(message: str) -> str:
    """Respell the Python parameters that a library message quotes as command-line flags."""
    return rename_parameters(message, _FLAGS)


def parse_hz(text: str, flag: str) -> float:
    """Parse a frequency or rate such as 2.4M, 125k, 868.1MHz or 1e6."""
    match = _NUMBER.fullmatch(text.strip())
    if not match or len(text) > 64:
        raise ChirpmarkError(f"{flag} must be a frequency such as 2.4M or 125000; got {text!r}.")
    return round(float(match[1]) * _SCALES[match[2].lower()], 4)


def parse_read_options(
    format: str | None,
    sample_rate: str | None,
    center: str | None,
    sf: int | None,
    bandwidth: str | None,
    channels: str | None,
) -> ReadOptions:
    from chirpmark.io.samples import require_format

    channel_texts = [] if channels is None else channels.split(",")
    return ReadOptions(
        format=None if format is None else require_format(format).name,
        sample_rate_hz=None if sample_rate is None else parse_hz(sample_rate, "--sample-rate"),
        center_hz=None if center is None else parse_hz(center, "--center"),
        sf=sf,
        bandwidth_hz=None if bandwidth is None else parse_hz(bandwidth, "--bandwidth"),
        channels_hz=[parse_hz(text, "--channels") for text in channel_texts] or None,
    )


def parse_cfo_range(text: str | None) -> CfoRange | None:
    from chirpmark.extraction.cfo_clusters import CfoRange

    if text is None or text == "all":
        return CfoRange() if text else None
    bounds_hz = [parse_hz(bound, "--offsets") for bound in text.split(":")]
    if len(bounds_hz) != 2 or bounds_hz[0] > bounds_hz[1]:
        raise ChirpmarkError(f"--offsets must be all or LOW:HIGH, such as -19k:-17k; got {text!r}.")
    return CfoRange(*bounds_hz)


def parse_symbols(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.strip("[]").split(",")]
    if all(part.isdecimal() and len(part) < 6 for part in parts):
        symbols = tuple(map(int, parts)) if parts[1:] else (0,) * int(parts[0])
        if 1 <= len(symbols) <= MAX_SYMBOLS:
            return symbols
    raise ChirpmarkError(
        f"--symbols must be 1 to {MAX_SYMBOLS} up-chirps, or a list such as 41,9,125; got {text!r}."
    )


def format_json_line(values: dict[str, Any]) -> str:
    return json.dumps(values, allow_nan=False)


def format_packet_line(metadata: PacketMetadata, reason: str | None = None) -> str:
    """Format a packet and its rejection reason as one line of text."""
    values = metadata.to_dict()
    channel = f" from {metadata.channel_hz / 1e6:.9g} MHz" if "channel_hz" in values else ""
    parts = [
        *([values["time"]] if "time" in values else []),
        *([f"{metadata.file} @{metadata.start_sample:.0f}"] if metadata.file != "-" else []),
        f"SF{metadata.sf} {metadata.bandwidth_hz / 1e3:g} kHz",
        f"SNR {metadata.snr_db:.1f} dB",
        f"CFO {metadata.cfo_hz:+.0f} Hz{channel}",
        *metadata.flags,
    ]
    return escape_control_characters("  ".join(parts + [f"rejected: {reason}"] * bool(reason)))
