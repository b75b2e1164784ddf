"""`chirpmark identify`."""

import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chirpmark.cli import options as opt
from chirpmark.cli.decode import Force, Sigmf
from chirpmark.core.text import escape_control_characters
from chirpmark.io.read_options import ReadOptions

if TYPE_CHECKING:
    from chirpmark.extraction.metadata import PacketMetadata
    from chirpmark.io.sigmf_annotations import SigmfAnnotations

logger = logging.getLogger(__name__)

_SYNC_SYMBOLS = 4.25  # The sync word and the down-chirps, after a preamble's up-chirps.

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A run's model directory.")]
Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...", help="Recordings, burst files, directories, or - for stdin."
    ),
]


def _create_rate_option(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(
        metavar="RATE", help=f"The fraction of {meaning}. Default: the model's, 0.01."
    )


@opt.add_read_options
def identify(
    model: Model,
    inputs: Inputs,
    options: ReadOptions,
    only_unknown: Annotated[
        bool, typer.Option("--only-unknown", help="Print only the packets that are not accepted.")
    ] = False,
    false_alarm: Annotated[
        float | None, _create_rate_option("enrolled devices' packets that may be rejected")
    ] = None,
    false_accept: Annotated[
        float | None, _create_rate_option("unknown devices' packets that may be accepted")
    ] = None,
    sigmf: Sigmf = None,
    force: Force = False,
    as_json: opt.Json = False,
) -> None:
    """Identify the transmitter of each packet or burst: accept, inconclusive or reject."""
    from chirpmark.inference.bundle import load_model
    from chirpmark.io.sigmf_annotations import annotate_recording

    bundle = load_model(model)
    rule = bundle.create_decision_rule(false_alarm, false_accept)
    if bundle.simulated:
        logger.warning("This model was trained on simulated devices.")
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        stack.enter_context(bundle.limit_threads())
        annotations = sigmf and stack.enter_context(
            annotate_recording(sigmf, inputs, options, overwrite=force)
        )
        bursts = bundle.prepare_bursts(inputs, **vars(options))
        for burst, prediction in bundle.iter_predictions(bursts, rule):
            counts[prediction.decision] += 1
            fields = burst.to_dict() | prediction.to_dict()
            if annotations and burst.metadata.sf:
                _annotate_packet(annotations, burst.metadata, fields)
            if not (only_unknown and prediction.known):
                print(
                    opt.format_json_line(fields) if as_json else format_prediction_line(fields),
                    flush=True,
                )
    if not counts:
        raise typer.Exit(1)
    logger.info(
        f"{counts['accept']} accepted, {counts['inconclusive']} inconclusive, "
        f"{counts['reject']} rejected."
    )


def format_prediction_line(fields: dict[str, Any]) -> str:
    """Format a burst's JSON fields for a terminal."""
    source = f"{fields.get('time', '')} {fields['file']}".strip()
    if "burst" in fields:
        source += f"#{fields['burst']}"
    elif "start_sample" in fields:
        source += f"@{fields['start_sample']:.0f}"
    if fields.get("device") is None:
        return escape_control_characters(f"{source}  NOT CLASSIFIED: {fields['reason']}")
    values = "distance {distance:.2f}  SNR {snr_db:.0f} dB  CFO {cfo_hz:+,.0f} Hz".format_map(
        fields
    )
    parts = source, _format_device(fields), values, *fields.get("flags", ()), fields["reason"]
    return escape_control_characters("  ".join(filter(None, parts)))


def _format_device(fields: dict[str, Any]) -> str:
    if fields["known"]:
        return str(fields["device"])
    status = "UNKNOWN" if fields["decision"] == "reject" else "INCONCLUSIVE"
    return f"{status} (nearest: {fields['device']})" if fields["device"] else status


def _annotate_packet(
    annotations: SigmfAnnotations, metadata: PacketMetadata, fields: dict[str, Any]
) -> None:
    annotations.add_packet(
        start_sample=metadata.start_sample,
        duration_s=(metadata.n_upchirps + _SYNC_SYMBOLS) * 2**metadata.sf / metadata.bandwidth_hz,
        offset_hz=metadata.offset_hz,
        bandwidth_hz=metadata.bandwidth_hz,
        label=_format_device(fields),
        comment=format_prediction_line(fields),
    )
