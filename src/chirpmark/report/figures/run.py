"""The confusion matrix and the tile map, which each run directory also contains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from chirpmark.core.arrays import Array
from chirpmark.core.atomic import atomic_path
from chirpmark.report.figures.style import render_figure, set_title, use_figure_style

if TYPE_CHECKING:
    from chirpmark.report.results import RunGroup


def preload_renderer() -> None:
    """Load the fonts and the PNG backend, which the first figure would otherwise wait for."""
    figure = Figure((1, 1))
    figure.suptitle("0")
    render_figure(figure, "png")


def save_run_figures(directory: str, record: Mapping[str, Any]) -> None:
    name, counts = record["name"], np.array(record["confusion"])
    with use_figure_style():
        confusion = plot_confusion_matrix(counts, record["devices"], _format_subtitle(name, record))
        for stem, figure in ("confusion", confusion), ("tiles", plot_tile_map(name, record)):
            if figure:
                with atomic_path(Path(directory, f"{stem}.png"), durable=False) as partial:
                    partial.write_bytes(render_figure(figure, "png"))


def plot_group_confusion(group: RunGroup) -> Figure:
    counts = group.confusion_matrices.sum(axis=0)
    return plot_confusion_matrix(counts, group.devices, _format_subtitle(group.name, group.record))


def plot_confusion_matrix(counts: Array, devices: Sequence[str], subtitle: str) -> Figure:
    side_inches = float(np.clip(2.4 + 0.22 * len(devices), 3.8, 9))
    figure = Figure((side_inches + 0.3, side_inches))
    axes = figure.subplots()
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    ticks = range(0, len(devices), -(-len(devices) // 40))
    names = [shorten_label(device) for device in devices[:: ticks.step]]
    axes.set_xticks(ticks, names, rotation=90 if max(map(len, names)) > 2 else 0)
    axes.set_yticks(ticks, names)
    if len(devices) <= 15:
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", c=color, size=8)
    else:
        figure.colorbar(image, label="fraction of the device's bursts", shrink=0.7)
    axes.set(xlabel="predicted device", ylabel="true device")
    set_title(figure, "Test bursts", subtitle)
    return figure


def plot_tile_map(name: str, record: Mapping[str, Any]) -> Figure | None:
    learned = record["learned"]
    if "tile_accuracy" not in learned:
        return None
    scores = np.array(learned["tile_accuracy"])
    figure = Figure((5.2, 3.0))
    axes = figure.subplots()
    axes.imshow(scores, cmap="viridis", origin="lower", aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        color = "black" if score > (scores.max() + scores.min()) / 2 else "white"
        axes.text(column, row, f"{score:.2f}", ha="center", va="center", color=color)
    for row, column in (divmod(tile, scores.shape[1]) for tile in learned["tiles"]):
        axes.add_patch(Rectangle((column - 0.45, row - 0.45), 0.9, 0.9, fill=False, ec="red", lw=2))
    axes.set(xlabel="tile in time", ylabel="tile in frequency", yticks=range(len(scores)))
    title = "Cross-validated accuracy per tile; selected tiles are boxed"
    set_title(figure, title, _format_subtitle(name, record))
    return figure


def shorten_label(label: str) -> str:
    return label if len(label) < 25 else f"{label[:12]}…{label[-11:]}"


def _format_subtitle(name: str, record: Mapping[str, Any]) -> str:
    return f"{name} on {record['data']['name']}"
