"""The content of the report, in reading order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from chirpmark.report import tables
from chirpmark.report.figures import comparison, example, open_set, run
from chirpmark.report.paper_grid import find_paper_grids, format_missing_commands
from chirpmark.report.results import DatasetResults, RunGroup, select_best_group
from chirpmark.report.significance import compare_groups
from chirpmark.report.sweep_axes import find_sweep_axes

_MAX_EMBEDDING_PLOTS, _MAX_ROC_CURVES = 3, 4


@dataclass(frozen=True)
class Block:
    """A heading of the page, and what follows it. `figures` are keyed by their file stem."""

    heading: str
    tables: list[tables.Table] = field(default_factory=list)
    figures: Mapping[str, Figure | None] = field(default_factory=dict)
    caption: str = ""
    commands: list[str] = field(default_factory=list)


def compare_with_best(results: DatasetResults) -> tables.Comparisons:
    """Test each group against the best on validation, or else the first, with the same data."""
    comparisons = {}
    for groups in results.comparable_sets:
        reference = select_best_group(groups) or groups[0]
        others = [g for g in groups if g is not reference and {*g.folds} & {*reference.folds}]
        for group, result in zip(others, compare_groups(others, reference), strict=True):
            comparisons[group] = reference, result
    return comparisons


def iter_blocks(
    results: DatasetResults,
    comparisons: tables.Comparisons,
    device_rows: dict[RunGroup, list[dict[str, Any]]],
) -> Iterator[Block]:
    featured, grids = results.featured_groups, find_paper_grids(results)
    accuracy = {"accuracy": comparison.plot_accuracy_overview([results])}
    yield Block("Accuracy", [tables.build_summary_table(results)], accuracy)
    if comparisons:
        yield Block("Paired tests", [tables.build_comparison_table(comparisons)])

    # A grid's own figure of mode counts includes the original signal.
    grid_keys = {"preproc", "preproc.nm"} if sum(map(len, grids)) == len(results.groups) else set()
    sweep_figures = {}
    for number, axis in enumerate(find_sweep_axes(results.groups), 1):
        if axis.is_training_size:
            caption = "Without dataset.test_path, each training size has its own test set."
            figures = {"learning_curve": comparison.plot_sweep_axis(axis, results.title)}
            yield Block("Learning curve", figures=figures, caption=caption)
        elif axis.key not in grid_keys:
            sweep_figures[f"sweep_{number}"] = comparison.plot_sweep_axis(axis, results.title)
    yield Block("Swept settings", figures=sweep_figures)
    for number, grid in enumerate(grids, 1):
        stem = "modes" if number == 1 else f"modes_{number}"
        yield Block(
            "The paper's Table 2",
            [tables.build_paper_table(results, grid)],
            {stem: comparison.plot_accuracy_by_mode_count(grid, results.title)},
            commands=format_missing_commands(grid),
        )

    yield Block(
        "Open-set decisions",
        [tables.build_open_set_table(results)],
        {"roc_det": open_set.plot_roc_and_det(featured[:_MAX_ROC_CURVES], results.title)},
        "The curves vary one threshold on the distance. Markers show the model's own thresholds, "
        "which depend on each burst's SNR, so a marker can lie off its curve. A rate outside the "
        "DET axes is drawn at their edge.",
    )
    yield Block("Devices", [tables.build_device_table(g, device_rows[g]) for g in featured])
    numbered = list(enumerate(featured, 1))
    yield Block(
        "Embeddings",
        figures={
            f"embeddings_{number}": example.plot_embeddings(group)
            for number, group in numbered[:_MAX_EMBEDDING_PLOTS]
        },
        caption="A sample of the first run's test bursts. t-SNE preserves neighborhoods, but not "
        "the distances between clusters.",
    )
    matrices = {f"confusion_{number}": run.plot_group_confusion(g) for number, g in numbered}
    yield Block("Confusion matrices", figures=matrices, caption="Summed over seeds and folds.")
    robustness = comparison.plot_robustness(featured, results.title)
    yield Block("Robustness", figures={"robustness": robustness})
    tile_maps = {f"tiles_{n}": run.plot_tile_map(group.name, group.record) for n, group in numbered}
    yield Block("Tiles", figures=tile_maps, caption="Of the first run: each selects its own tiles.")
    yield Block("Example burst", figures={"burst": example.plot_burst(featured[0])})
