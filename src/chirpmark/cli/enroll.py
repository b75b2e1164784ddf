"""`chirpmark enroll`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from chirpmark.cli import options as opt
from chirpmark.cli.identify import Inputs, Model, format_prediction_line
from chirpmark.core.text import normalize_unicode
from chirpmark.io.read_options import ReadOptions

logger = logging.getLogger(__name__)


@opt.add_read_options
def enroll(
    model: Model,
    inputs: Inputs,
    options: ReadOptions,
    label: Annotated[str, typer.Option(metavar="NAME", help="The device that sent them all.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="NEW", help="The new model's directory.")
    ],
    offsets: opt.Offsets = None,
    force: Annotated[
        bool, typer.Option("--force", help="Enroll even if the packets contradict the label.")
    ] = False,
    as_json: opt.Json = False,
) -> None:
    """Add a transmitter to a model, without training again."""
    cfo_range = opt.parse_cfo_range(offsets)
    from chirpmark.inference.bundle import load_model
    from chirpmark.inference.bundle_format import require_empty_directory
    from chirpmark.inference.enrollment import NoUsablePacketsError, enroll_bursts

    require_empty_directory(output)
    bundle, label = load_model(model), normalize_unicode(label)
    prepared = bundle.prepare_bursts(inputs, **vars(options))
    try:
        enrolled, bursts = enroll_bursts(bundle, prepared, label, cfo_range, force=force)
    except NoUsablePacketsError as error:
        logger.error(str(error))
        raise typer.Exit(1) from None
    enrolled.save(output)
    for burst in bursts:
        if as_json:
            fields = {"label": label, "enrolled": not burst.rejection_reason}
            print(opt.format_json_line(burst.to_dict() | fields))
        elif burst.rejection_reason:
            logger.info(format_prediction_line(burst.to_dict()))
    action = "Added to" if label in bundle.devices else "Enrolled"
    count = sum(not burst.rejection_reason for burst in bursts)
    logger.info(f"{action} {label!r} from {count} packets. Saved {output}.")
