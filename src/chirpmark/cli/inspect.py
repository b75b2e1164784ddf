"""`chirpmark inspect`."""

import logging
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chirpmark.cli import options as opt
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import escape_control_characters
from chirpmark.io.read_options import ReadOptions

if TYPE_CHECKING:
    from chirpmark.extraction.metadata import PacketMetadata

logger = logging.getLogger(__name__)

_COLUMNS = {
    "bursts": ("bursts", "d"),
    "usable": ("usable", "d"),
    "cfo_hz": ("CFO Hz", "+.0f"),
    "cfo_spread_hz": ("spread Hz", ".0f"),
    "snr_db": ("SNR dB", ".1f"),
    "power_db": ("power dB", ".1f"),
}


@opt.add_read_options
def inspect(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A recording, - for a pipe, bursts, or a data set."),
    ],
    options: ReadOptions,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FIGURE.png", help="Default: NAME-inspect.png."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the figure.")] = False,
    symbols: opt.Symbols = None,
    as_json: opt.Json = False,
) -> None:
    """Summarize and plot a recording or a data set."""
    from chirpmark.inspection.figures import save_survey_figure
    from chirpmark.inspection.survey import DatasetSurvey, survey_input

    def print_message(text: str) -> None:
        (logger.info if as_json else print)(escape_control_characters(opt.format_flags(text)))

    def print_packet(metadata: PacketMetadata, reason: str | None) -> None:
        line = opt.format_json_line(metadata.to_dict(detailed=True) | {"reason": reason})
        print(line if as_json else opt.format_packet_line(metadata, reason), flush=True)

    figure_path = _resolve_figure_path(file, output, force=force)
    burst_symbols = opt.parse_symbols(symbols)
    survey = survey_input(file, options, burst_symbols, print_packet)
    if isinstance(survey, DatasetSurvey):
        rows = [device.to_dict() for device in survey.devices]
        if as_json:
            for row in rows:
                print(opt.format_json_line(row))
        else:
            _print_device_table(rows)
    for text in survey.summary:
        print_message(text)
    save_survey_figure(survey, figure_path)
    print_message(f"Saved the figure as {figure_path}")
    if survey.is_empty:
        raise typer.Exit(1)


def _resolve_figure_path(source: str, output: Path | None, *, force: bool) -> Path:
    if output is None:
        stem = "stdin" if source == "-" else Path(source).resolve().stem[:100]
        paths = (Path(f"{stem}-inspect{f'-{n}' * (n > 1)}.png") for n in count(1))
        return next(path for path in paths if force or not path.exists())
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ChirpmarkError(f"--output must end in .png, .pdf or .svg; got {output}.")
    if output.exists() and not force:
        raise ChirpmarkError(f"{output} exists. Choose another name, or overwrite it with --force.")
    return output


def _print_device_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    keys = [key for key in _COLUMNS if any(row[key] is not None for row in rows)]
    columns = (Column(_COLUMNS[key][0], justify="right", no_wrap=True) for key in keys)
    table = Table(Column("device", overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        cells = ("-" if row[key] is None else format(row[key], _COLUMNS[key][1]) for key in keys)
        table.add_row(escape_control_characters(row["label"]), *cells)
    Console(markup=False, emoji=False).print(table)
