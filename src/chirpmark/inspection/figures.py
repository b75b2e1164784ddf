"""The figures of `chirpmark inspect`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import escape_control_characters
from chirpmark.inspection.survey import DatasetSurvey, RecordingSurvey

_BLUE, _ORANGE, _GRAY = "#2a6fb0", "#ff9f1c", "#c9ced6"
_MAX_LABELED_DEVICES = 60
_MAX_LABELED_PACKETS = 16
_MAX_MARKERS = 20_000
_RANGE_DB = 60.0


def save_survey_figure(survey: RecordingSurvey | DatasetSurvey, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Glyphs that the font lacks are rendered as boxes, which needs no warning.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(layout="constrained")
        if isinstance(survey, RecordingSurvey):
            _plot_recording(figure, survey)
        else:
            _plot_devices(figure, survey)
        try:
            with atomic_path(path, durable=False) as partial:
                figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
        except OSError as error:
            raise ChirpmarkError(f"Could not write {path}: {error.strerror}.") from None


def _plot_recording(figure: Any, survey: RecordingSurvey) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    figure.set_size_inches(11, 5.5)
    axes, recording = figure.subplots(), survey.recording
    rate_hz, power_db = recording.sample_rate_hz, survey.waterfall.power_db
    if len(power_db):
        end_s = len(power_db) * survey.waterfall.row_samples / rate_hz
        max_db = float(power_db.max())
        image = axes.imshow(
            power_db.T,
            origin="lower",
            aspect="auto",
            cmap="gray",
            extent=(0, end_s, -rate_hz / 2e3, rate_hz / 2e3),
            vmin=max(max_db - _RANGE_DB, min(max_db - 10, np.percentile(power_db, 25))),
            vmax=max_db,
        )
        figure.colorbar(image, label="Peak power (dBFS)", pad=0.01)
    boxes = []
    for packet, _ in survey.packets:
        left = packet.start_sample / rate_hz
        right = left + packet.n_upchirps * 2**packet.sf / packet.bandwidth_hz
        low, high = ((packet.offset_hz + sign * packet.bandwidth_hz / 2) / 1e3 for sign in (-1, 1))
        boxes.append([(left, low), (right, low), (right, high), (left, high)])
        if len(survey.packets) <= _MAX_LABELED_PACKETS:
            text = "\n".join([f"SF{packet.sf}", f"{packet.snr_db:.0f} dB", *packet.flags])
            position = {"xytext": (0, 3), "textcoords": "offset points", "va": "bottom"}
            axes.annotate(text, (left, high), color="white", fontsize=8, **position)
    legend = {"usable preamble": "#35c3f0", "rejected preamble": _ORANGE}
    colors = [list(legend.values())[bool(reason)] for _, reason in survey.packets]
    axes.add_collection(PolyCollection(boxes, facecolors="none", edgecolors=colors), autolim=False)
    if handles := [Patch(fill=False, color=c, label=k) for k, c in legend.items() if c in colors]:
        figure.legend(handles=handles, loc="outside lower right", ncols=2, frameon=False)
    center = "the center" if recording.center_hz is None else f"{recording.center_hz / 1e6:.9g} MHz"
    axes.set(xlabel="Time (s)", ylabel=f"Frequency from {center} (kHz)")
    axes.set_title(_truncate_text(recording.name, 90), loc="left")
    axes.set_title(f"Packets: {len(survey.packets):,}", loc="right")


def _plot_devices(figure: Any, survey: DatasetSurvey) -> None:
    devices, rows = survey.devices, np.arange(len(survey.devices))
    titles = {"cfo_hz": "CFO (Hz)", "snr_db": "SNR (dB)", "power_db": "Power (dB)"}
    titles = {key: t for key, t in titles.items() if any(len(d.get_values(key)) for d in devices)}
    figure.set_size_inches(11, 1.6 + min(10.0, 0.35 * max(3, len(devices))))
    figure.suptitle(_truncate_text(survey.name, 110), x=0.01, ha="left")
    bars, *scatters = figure.subplots(1, 1 + len(titles), sharey=True, squeeze=False)[0]

    edges = np.stack([rows - 0.35, rows + 0.35], axis=1).ravel()
    for label, color, counts in (
        ("rejected", _GRAY, [device.burst_count for device in devices]),
        ("usable", _BLUE, [len(device.measurements) for device in devices]),
    ):
        if devices:  # One step patch renders much faster than thousands of bars.
            steps = np.stack([counts, np.zeros(len(rows))], axis=1).ravel()[:-1]
            bars.stairs(steps, edges, orientation="horizontal", fill=True, fc=color, label=label)
    if any(len(device.measurements) < device.burst_count for device in devices):
        figure.legend(loc="outside lower right", ncols=2, frameon=False)
    step = -(-len(devices) // _MAX_LABELED_DEVICES) or 1
    bars.set_yticks(rows[::step], [_truncate_text(device.label, 30) for device in devices[::step]])
    bars.set(xlabel="Bursts", ylim=(len(devices) - 0.5, -0.6))
    bars.locator_params(axis="x", integer=True)

    for axes, (name, title) in zip(scatters, titles.items(), strict=True):
        series = [device.get_values(name) for device in devices]
        series = [values[:: 1 + len(values) * len(series) // _MAX_MARKERS] for values in series]
        # Time increases downward within a device's row, so that drift is visible.
        y = [row + np.linspace(-0.35, 0.35, len(x) + 2)[1:-1] for row, x in enumerate(series)]
        size = 5 if sum(map(len, series)) < 300 else 2
        axes.plot(np.concatenate(series), np.concatenate(y), ".", ms=size, color=_BLUE)
        axes.set_xlabel(title)
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="x", nbins=5)
    for axes in (bars, *scatters):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", color="#e6e8ec")
        axes.set_axisbelow(True)


def _truncate_text(text: str, max_length: int) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= max_length else "…" + text[1 - max_length :]
