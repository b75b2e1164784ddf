"""The report's files: one HTML page, CSV files, LaTeX tables and figures."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from xxhash import xxh3_128_hexdigest

from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_file_digest
from chirpmark.core.progress import track_progress
from chirpmark.report.figures.comparison import plot_accuracy_overview
from chirpmark.report.figures.style import render_figure, use_figure_style
from chirpmark.report.latex import render_latex_table
from chirpmark.report.results import group_runs
from chirpmark.report.sections import compare_with_best, iter_blocks
from chirpmark.report.tables import build_csv_rows, compute_device_rows
from chirpmark.runs.run_directory import RunRecord, format_csv, write_json

_MANIFEST_FILE = ".report.json"


def write_report(runs: Sequence[RunRecord], output_directory: Path) -> None:
    """Write `index.html`, `results.csv`, `devices.csv`, `table.tex` and `figures/` for `runs`."""
    datasets = group_runs(runs)
    files: dict[str, bytes] = {}
    sections, result_rows, device_rows, latex_tables = [], [], [], []
    with use_figure_style(), track_progress("figures", None, "figure") as advance:

        def add_figures(figures: Mapping[str, Figure | None], suffix: str = "") -> dict[str, str]:
            """Render to `files`, and return each PNG in Base64, by its name."""
            images = {}
            for name, figure in figures.items():
                if figure:
                    stem = f"figures/{name}{suffix}"
                    files.update({f"{stem}.{f}": render_figure(figure, f) for f in ("png", "pdf")})
                    images[name] = b64encode(files[f"{stem}.png"]).decode()
                    advance(1)
            return images

        overview = add_figures(
            {"overview": plot_accuracy_overview(datasets)} if datasets[1:] else {}
        )
        for number, results in enumerate(datasets, 1):
            comparisons = compare_with_best(results)
            by_group = {group: compute_device_rows(group) for group in results.groups}
            result_rows += build_csv_rows(results, comparisons)
            for group, rows in by_group.items():
                device_rows += [
                    {"data": results.title, "setting": group.name} | row for row in rows
                ]
            blocks = []
            for block in iter_blocks(results, comparisons, by_group):
                images = add_figures(block.figures, f"_data{number}" * (number > 1))
                latex_tables += [render_latex_table(t, results.title) for t in block.tables[:1]]
                if images or block.tables:
                    blocks.append((block, images))
            sections.append((results, blocks))

    templates = Environment(
        loader=PackageLoader("chirpmark.report", "."), autoescape=True, undefined=StrictUndefined
    )
    texts = {
        "results.csv": _format_rows(result_rows),
        "devices.csv": _format_rows(device_rows),
        "table.tex": "\n".join(latex_tables),
        "index.html": templates.get_template("page.html").render(
            sections=sections, overview=overview
        ),
    }
    replace_report(output_directory, files | {name: text.encode() for name, text in texts.items()})


def _format_rows(rows: list[dict[str, Any]]) -> str:
    return format_csv(rows, list(dict.fromkeys(key for row in rows for key in row)))


def replace_report(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files`, overwriting only the unmodified files of an earlier report."""
    manifest = directory / _MANIFEST_FILE
    old_digests = set(json.loads(manifest.read_bytes())) if manifest.exists() else set()

    def is_generated(file: Path) -> bool:
        return file.is_file() and compute_file_digest(file) in old_digests

    for file in (directory / name for name in files):
        if file.exists() and not is_generated(file):
            raise ChirpmarkError(
                f"{file} was edited, or was not written by a report. Choose another directory."
            )
    new_digests = set(map(xxh3_128_hexdigest, files.values()))
    # The manifest is updated first, so that an interrupted report can be overwritten.
    write_json(manifest, sorted(old_digests | new_digests))
    for file in list(filter(is_generated, directory.glob("figures/*"))):
        file.unlink()
    for name, content in files.items():
        with atomic_path(directory / name, durable=False) as partial:
            partial.write_bytes(content)
    write_json(manifest, sorted(new_digests))
