"""The style and rendering that all figures share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill, shorten
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLE = {
    "text.parse_math": False,  # Labels are user input.
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the style. Figures must be both created and rendered within this context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        yield


def render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=130)
    # Layout dominates the rendering time, so freeze it for the next format.
    figure.set_layout_engine("none")
    return buffer.getvalue()


def set_title(figure: Figure, *lines: str) -> None:
    """Set a title of several lines, each wrapped to the figure's width."""
    width = int(12 * figure.get_figwidth())
    figure.suptitle("\n".join(fill(shorten(line, 200), width) for line in lines))


def get_line_style(index: int) -> dict[str, Any]:
    """Return a color and a marker that differ for each of 40 series."""
    return {"color": f"C{index % 10}", "marker": "osD^"[(index + index // 20) % 4]}
