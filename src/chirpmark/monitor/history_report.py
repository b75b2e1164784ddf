"""The report of a state file: each address's CFO and distance over time, with its alerts."""

from base64 import b64encode
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.progress import track_progress
from chirpmark.monitor.state import HistoryRow, StateFile
from chirpmark.report.figures.style import render_figure, use_figure_style
from chirpmark.report.page import replace_report
from chirpmark.runs.run_directory import format_csv

MAX_FIGURES = 100

_STATUS_COLORS = {"learning": "C0", "match": "C2", "inconclusive": "0.6", "mismatch": "C1"}


def write_history_report(state_path: Path, output_directory: Path) -> int:
    """Write `index.html`, `addresses.csv` and `figures/`, and return the number of addresses.

    The `MAX_FIGURES` addresses with the most alerts, then the most packets, get a figure.
    """
    files, images = {}, {}
    with StateFile(state_path, is_writer=False) as store, use_figure_style():
        summaries = store.summarize_addresses()
        if not summaries:
            raise ChirpmarkError(f"{state_path} has no addresses yet.")
        summaries.sort(key=lambda summary: (-summary.alert_count, -summary.packet_count))
        plotted = [summary.address for summary in summaries[:MAX_FIGURES] if summary.packet_count]
        with track_progress("figures", len(plotted), "figure") as advance:
            for number, address in enumerate(plotted, 1):
                png = render_figure(plot_history(store.read_history(address)), "png")
                files[f"figures/address{number}.png"] = png
                images[address] = b64encode(png).decode()
                advance(1)
    rows = [summary.to_dict() for summary in summaries]
    loader = PackageLoader("chirpmark.monitor", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("history.html").render(
        name=state_path.name, rows=rows, images=images
    )
    files |= {"index.html": page.encode(), "addresses.csv": format_csv(rows, [*rows[0]]).encode()}
    replace_report(output_directory, files)
    return len(rows)


def plot_history(history: list[HistoryRow]) -> Figure:
    """Plot the CFO and the distance of one address's packets, colored by status."""
    columns = dict(zip(HistoryRow._fields, zip(*history, strict=True), strict=True))
    times = (np.array(columns["time_s"]) * 1e3).astype("datetime64[ms]")
    statuses, is_alert = np.array(columns["status"]), np.array(columns["alert"], bool)
    figure = Figure(figsize=(9, 3.6))
    cfo_axes, distance_axes = figure.subplots(2, sharex=True)
    for axes, column in (cfo_axes, "cfo_hz"), (distance_axes, "distance"):
        values = np.array(columns[column], float)
        for status, color in _STATUS_COLORS.items():
            rows = statuses == status
            axes.plot(times[rows], values[rows], ".", color=color, markersize=4, label=status)
        axes.plot(
            times[is_alert], values[is_alert], "o", color="C3", fillstyle="none", label="alert"
        )
    cfo_axes.set_ylabel("CFO (Hz)")
    cfo_axes.ticklabel_format(axis="y", useOffset=False)
    distance_axes.set(ylabel="distance", xlabel="time (UTC)")
    distance_axes.set_yscale("symlog", linthresh=2)
    distance_axes.yaxis.set_major_formatter("{x:g}")
    distance_axes.set_ylim(0, max(10, distance_axes.get_ylim()[1]))
    distance_axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    figure.legend(handles=cfo_axes.lines, loc="outside upper center", ncols=5)
    return figure
