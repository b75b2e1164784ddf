"""Figures of individual test bursts: one through the stages, and many as embeddings."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from chirpmark.core.arrays import group_rows_by_label
from chirpmark.core.types import SAMPLES_PER_CHIP
from chirpmark.report.figures.run import shorten_label
from chirpmark.report.figures.style import get_line_style, set_title
from chirpmark.report.results import RunGroup
from chirpmark.runs.run_directory import EMBEDDINGS_FILE, EXAMPLE_FILE

_MAX_LEGEND_ENTRIES = 20


def plot_embeddings(group: RunGroup) -> Figure | None:
    """Plot the first run's test embeddings in two dimensions, by t-SNE."""
    arrays = group.runs[0].read_arrays(EMBEDDINGS_FILE)
    if not arrays or len(arrays["points"]) < 4 or not np.ptp(arrays["points"], axis=0).any():
        return None
    from sklearn.manifold import TSNE

    by_label = group_rows_by_label(arrays["labels"])
    # A perplexity near the bursts per device would collapse each cluster to a point.
    perplexity = float(np.clip(len(arrays["points"]) / len(by_label) / 3, 3, 30))
    projection = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
    points = projection.fit_transform(arrays["points"])
    figure = Figure((5.4, 4.4))
    axes = figure.subplots()
    for index, (label, rows) in enumerate(by_label.items()):
        style, name = get_line_style(index), shorten_label(label)
        if label not in group.record["devices"]:
            style, name = {"color": "black", "marker": "x+"[index % 2]}, f"{name} (unknown)"
        axes.plot(*points[rows].T, ls="", ms=3.5, alpha=0.8, label=name, **style)
    axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    if len(by_label) <= _MAX_LEGEND_ENTRIES:
        axes.legend(handles=axes.lines, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    set_title(figure, "Test embeddings", f"{group.name} on {group.record['data']['name']}")
    return figure


def plot_burst(group: RunGroup) -> Figure | None:
    """Plot one test burst, and each stage's output for it."""
    arrays, record = group.runs[0].read_arrays(EXAMPLE_FILE), group.record
    if not arrays:
        return None
    name, rate_hz = record["stages"]["preproc"]["name"], record["radio"]["bandwidth_hz"]
    rate_hz *= SAMPLES_PER_CHIP
    titles = {"original": f"spectrogram before {name}", "spec": f"spectrogram after {name}"}
    if "original" not in arrays or name == "none":
        titles = {"spec": f"output of spec={record['stages']['spec']['name']}"}
    titles["selector"] = "model input: selected tiles"
    images = {title: arrays[kind] for kind, title in titles.items() if kind in arrays}
    images = {title: image for title, image in images.items() if image.ndim == 2}
    figure = Figure((9, 5 if images else 3.8))
    bottom_row: Any = list(images) or ["features"]
    mosaic: Any = [["burst"] * len(bottom_row), bottom_row]
    panels = figure.subplot_mosaic(mosaic, height_ratios=[1, 2 if images else 1])
    samples, duration_ms = arrays["burst"], 1e3 * len(arrays["burst"]) / rate_hz
    excerpt = samples[: 2048 if len(samples) <= 16_384 else 8192]
    time_ms = 1e3 * np.arange(len(excerpt)) / rate_hz
    panels["burst"].plot(time_ms, excerpt.real, lw=0.6, label="I")
    panels["burst"].plot(time_ms, excerpt.imag, lw=0.6, label="Q")
    panels["burst"].set(title="start of the aligned burst", xlabel="time (ms)", xmargin=0)
    panels["burst"].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    for title, image in images.items():
        is_full = title != titles["selector"] and len(image) == record["stages"]["spec"].get("ws")
        extent = (0, duration_ms, -rate_hz / 2e3, rate_hz / 2e3) if is_full else None
        pixels = np.abs(image) if np.iscomplexobj(image) else image
        panels[title].imshow(pixels, origin="lower", aspect="auto", extent=extent)
        labels = ("time (ms)", "frequency (kHz)") if is_full else ("column", "row")
        panels[title].set(title=title, xlabel=labels[0], ylabel=labels[1])
    if not images:
        features = next(arrays[k] for k in ("selector", "spec", "preproc", "burst") if k in arrays)
        for part in (features.real, features.imag) if np.iscomplexobj(features) else [features]:
            panels["features"].plot(part.ravel(), lw=0.6)
        panels["features"].set(title="model input", xlabel="feature", xmargin=0)
    set_title(figure, "A test burst", f"{group.name} on {record['data']['name']}")
    return figure
