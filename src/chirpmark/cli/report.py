"""`chirpmark report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Runs or sweeps, by default the latest; or one state file of the monitor.",
        ),
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The report's directory.")
    ] = Path("report"),
) -> None:
    """Write the tables and figures of runs or sweeps, or a monitor's history."""
    if directories and len(directories) == 1 and directories[0].is_file():
        from chirpmark.monitor.history_report import write_history_report

        address_count = write_history_report(directories[0], output_directory)
        print(f"Wrote {output_directory / 'index.html'} for {address_count} addresses.")
        return

    from chirpmark.runs.run_directory import find_latest_directory, find_runs

    directories = directories or [find_latest_directory()]
    runs = find_runs(directories)
    from chirpmark.report.page import write_report

    write_report(runs, output_directory)
    source = f"{len(runs)} run{'s' * (len(runs) > 1)}"
    source += f" in {directories[0]}" if len(directories) == 1 else ""
    print(f"Wrote {output_directory / 'index.html'} from {source}.")
