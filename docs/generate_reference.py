"""Writes reference.md from the commands' help and the public docstrings: `make reference`."""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

import chirpmark
from chirpmark.cli.main import app
from chirpmark.dsp.detect import find_packets
from chirpmark.inference.bundle import Bundle

PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference

Every command and every public name. `make reference` generates this page.
Python's `help()` adds each parameter's shape and unit.

## Commands

`chirpmark --version` prints the version.
[Configuration](configuration.md) has the settings of `train`.

| exit status | meaning |
|---|---|
| 0 | done |
| 1 | nothing was found, or a job of a sweep failed |
| 2 | invalid input, with a message |
| 130, 143, 141 | ended by Ctrl-C, by SIGTERM, or by a closed output pipe |"""


def format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def is_read_option(parameter: Any) -> bool:
    return getattr(parameter, "rich_help_panel", None) == "Recording"


def iter_command_lines(name: str, command: Any) -> Iterator[str]:
    parameters = [parameter for parameter in command.params if not is_read_option(parameter)]
    shared = " It also takes the [recording options](#recording-options)."
    yield from (
        "",
        f"### chirpmark {name}",
        "",
        command.help + shared * (parameters != command.params),
    )
    yield from iter_parameter_lines(parameters)


def iter_parameter_lines(parameters: list[Any]) -> Iterator[str]:
    if parameters:
        yield from ("", "| argument | meaning |", "|---|---|")
    for parameter in parameters:
        flags = [flag for flag in parameter.opts if flag.startswith("-")]
        has_value = not getattr(parameter, "is_flag", False)
        metavar = parameter.metavar or parameter.name.upper()
        usage = f"{', '.join(flags)} {metavar if has_value else ''}"
        has_default = has_value and parameter.default is not None
        default = f" Default: `{parameter.default}`." if has_default else ""
        yield f"| `{format_cell(usage)}` | {format_cell(parameter.help or '')}{default} |"


def format_member(name: str, member: Any) -> str:
    summary = format_cell((inspect.getdoc(member) or "").partition("\n\n")[0])
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return f"| `{name}` | {summary} |"
    signature = inspect.signature(member, annotation_format=Format.FORWARDREF)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    signature = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"| `{name}{format_cell(str(signature))}` | {summary} |"


def iter_python_lines() -> Iterator[str]:
    yield from (
        "",
        "## Python",
        "",
        "Import each from `chirpmark`. `load_model` returns a `Bundle`.",
    )
    yield from ("", "| name | meaning |", "|---|---|")
    for name in sorted(chirpmark.__all__, key=str.lower):
        yield format_member(name, getattr(chirpmark, name))
    yield format_member("dsp.detect.find_packets", find_packets)
    for name in [
        "identify",
        "enroll",
        "embed",
        "predict_proba",
        "remove_devices",
        "rename_device",
        "save",
    ]:
        yield format_member(f"Bundle.{name}", getattr(Bundle, name))


def render_reference() -> str:
    lines = [INTRODUCTION]
    commands = vars(get_command(app))["commands"]
    for name, command in commands.items():
        lines += iter_command_lines(name, command)
    lines += ["", "### Recording options"]
    lines += iter_parameter_lines([*filter(is_read_option, commands["extract"].params)])
    return "\n".join([*lines, *iter_python_lines(), ""])


if __name__ == "__main__":
    PATH.write_text(render_reference(), encoding="utf-8")
