"""The `chirpmark` command: its subcommands, and how errors and signals end it."""

import gc
import logging
import os
import signal
import sys
import threading
from types import FrameType
from typing import Annotated, Any

import typer

from chirpmark import __version__
from chirpmark.cli.cache import cache
from chirpmark.cli.console import configure_logging
from chirpmark.cli.decode import decode
from chirpmark.cli.devices import devices
from chirpmark.cli.enroll import enroll
from chirpmark.cli.extract import extract
from chirpmark.cli.identify import identify
from chirpmark.cli.inspect import inspect
from chirpmark.cli.monitor import monitor
from chirpmark.cli.report import report
from chirpmark.cli.simulate import simulate
from chirpmark.core.errors import ChirpmarkError, format_error

logger = logging.getLogger(__name__)

_SIGPIPE_STATUS = 141
_PLOT_MODULES = ("jinja2", "matplotlib")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Identify LoRa transmitters by their hardware impairments."""
    if version:
        print(f"chirpmark {__version__}")
        raise typer.Exit


@app.command("train")
def _show_train_help() -> None:
    """Train and test a model, or sweep over settings. Takes Hydra's arguments."""


for _command in (
    report,
    inspect,
    extract,
    identify,
    enroll,
    decode,
    monitor,
    devices,
    simulate,
    cache,
):
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for number in signal.Signals:
        is_ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN  # nohup
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not is_ignored:
            signal.signal(number, _raise_signal_exit)
    configure_logging()
    sys.unraisablehook = _resend_signal
    # Idle threads of torch and OpenBLAS would otherwise spin on the cores that our kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # log2 of the cycles
    # Importing torch creates millions of objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    try:
        # Hydra reads its own arguments, --help among them.
        if arguments[:1] == ["train"]:
            from chirpmark.cli.train import train

            train(arguments[1:])
        else:
            app(arguments, "chirpmark")
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit) as error:
        # Click reports a closed pipe as status 1, which here means that nothing was found.
        if not any(isinstance(cause, BrokenPipeError) for cause in (error, error.__context__)):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The flush at exit would fail again.
        sys.exit(_SIGPIPE_STATUS)
    except (ChirpmarkError, OSError, MemoryError) as error:
        logger.error(f"Error: {format_error(error)}")
        sys.exit(2)
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        remedy = "pip install './lite[plots]'" if module in _PLOT_MODULES else "pip install ."
        logger.error(f"Error: this needs the module {module}. In chirpmark's clone: {remedy}")
        sys.exit(2)
    finally:
        # Skipping the collection at exit saves a second, but Triton would report it as a leak.
        if "triton" not in sys.modules:
            gc.freeze()


class _SignalExit(SystemExit):
    """Lightning would turn Ctrl-C into status 1 and SIGTERM into 0. It lets this through."""


def _raise_signal_exit(number: int, frame: FrameType | None) -> None:
    raise _SignalExit(128 + number)


def _resend_signal(unraisable: Any) -> None:
    """Python drops an exception in a destructor or a C callback, where a signal may land."""
    if isinstance(error := unraisable.exc_value, _SignalExit):
        threading.Timer(0.02, os.kill, (os.getpid(), int(error.code or 0) - 128)).start()
    else:
        sys.__unraisablehook__(unraisable)
