"""`chirpmark devices`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from chirpmark.cli import options as opt
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import escape_control_characters, normalize_unicode

logger = logging.getLogger(__name__)


def devices(
    path: Annotated[
        Path,
        typer.Argument(metavar="MODEL_OR_STATE", help="A model directory, or a monitor's state."),
    ],
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove a device. May be repeated.")
    ] = None,
    rename: Annotated[
        tuple[str, str] | None, typer.Option(metavar="OLD NEW", help="Rename a device.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="NEW", help="Where an edited model is written."),
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """List, remove or rename the devices of a model or of a monitor's state file."""
    removed = [normalize_unicode(name) for name in remove or ()]
    renamed = [normalize_unicode(name) for name in rename or ()]
    if path.is_dir():
        rows = _edit_bundle(path, removed, renamed, output)
    elif output:
        raise ChirpmarkError(f"--output is for a model directory; got {path}.")
    else:
        rows = _edit_state(path, removed, renamed)
    if as_json:
        for row in rows:
            print(opt.format_json_line(row))
    elif rows:
        _print_table(rows)
    else:
        logger.info(f"{path} has no devices.")


def _edit_bundle(
    path: Path, removed: list[str], renamed: list[str], output: Path | None
) -> list[dict[str, Any]]:
    from chirpmark.inference.bundle import load_model

    if bool(output) != bool(removed or renamed):
        raise ChirpmarkError("A model is edited into a copy: use --remove or --rename with -o NEW.")
    bundle = load_model(path)
    if removed:
        bundle = bundle.remove_devices(removed)
    if renamed:
        bundle = bundle.rename_device(*renamed)
    if output:
        bundle.save(output)
    return [{"device": device} for device in bundle.devices]


def _edit_state(path: Path, removed: list[str], renamed: list[str]) -> list[dict[str, Any]]:
    from chirpmark.monitor.state import StateFile

    with StateFile(path, is_writer=False) as store:
        for address in removed:
            store.remove_address(address)
        if renamed:
            store.rename_address(*renamed)
        store.commit()
        return [summary.to_dict() for summary in store.summarize_addresses()]


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*rows[0], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row.values()))
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
