"""The grid of Table 2 in Baldini and Bonavitacola, Electronics 2024, 13(10), 1925."""

import json
import re
import shlex
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from chirpmark.report.results import DatasetResults, RunGroup, select_best_group

MODE_COUNTS, WINDOW_SIZES = (0, 2, 3, 4, 5), (128, 256)
SELECTOR_LABELS = {"none": "full image", "lbp": "8 tiles"}
_GRID_SETTING = re.compile(r"(preproc|selector)\..*|spec\.ws|code\.digest")
_GRID_OVERRIDE = re.compile(r"\W*(preproc|selector|spec\.ws|seed|experiment|resume)\b")


class GridPoint(NamedTuple):
    """`mode_count=0` is the original signal."""

    selector: str
    mode_count: int
    ws: int


type Grid = dict[GridPoint, RunGroup]


def find_paper_grids(results: DatasetResults) -> list[Grid]:
    """Return the sets of groups that vary the paper's three factors, and nothing else.

    A single point is a grid only if it was run with `experiment=paper`.
    """
    families: dict[str, dict[GridPoint, list[RunGroup]]] = defaultdict(lambda: defaultdict(list))
    for group in results.groups:
        if point := _get_grid_point(group):
            fixed = {k: v for k, v in group.settings.items() if not _GRID_SETTING.fullmatch(k)}
            families[json.dumps(fixed, sort_keys=True)][point].append(group)
    grids = [
        {point: select_best_group(family[point]) or family[point][0] for point in sorted(family)}
        for family in families.values()
    ]
    return [grid for grid in grids if len(grid) > 1 or uses_paper_experiment(grid)]


def uses_paper_experiment(grid: Grid) -> bool:
    return all("experiment=paper" in group.record["overrides"] for group in grid.values())


def select_table_points(grid: Grid) -> list[GridPoint]:
    """Return the rows of Table 2 that exist, each with the best mode count on validation."""
    rows: dict[tuple[bool, bool, int], dict[RunGroup, GridPoint]] = defaultdict(dict)
    for point, group in grid.items():
        rows[point.selector != "none", point.mode_count > 0, point.ws][group] = point
    return [row[select_best_group(row) or next(iter(row))] for _, row in sorted(rows.items())]


def format_missing_commands(grid: Grid) -> list[str]:
    """Return the commands that complete `grid`, with the same other settings."""
    group = next(iter(grid.values()))
    overrides = group.record["overrides"]
    shared = [item for item in overrides if item.startswith("experiment=")]
    shared += [item for item in overrides if not _GRID_OVERRIDE.match(item)]
    if len(group.folds) > 1:
        shared = [item for item in shared if not item.startswith("dataset.fold=")]
        shared.append(f"dataset.fold={','.join(map(str, group.folds))}")
    # Window sizes that lack the same mode counts share a command.
    missing = defaultdict(list)
    for selector, ws in product(SELECTOR_LABELS, WINDOW_SIZES):
        if counts := [n for n in MODE_COUNTS if GridPoint(selector, n, ws) not in grid]:
            missing[",".join(f"vmd{n}" if n else "none" for n in counts), selector].append(str(ws))
    return [
        shlex.join(["chirpmark", "train", "-m", *shared])
        + f" preproc={preprocs} spec.ws={','.join(sizes)} selector={selector}"
        + f" seed={','.join(map(str, group.seeds))}"
        for (preprocs, selector), sizes in missing.items()
    ]


def _get_grid_point(group: RunGroup) -> GridPoint | None:
    settings = group.settings
    mode_count = {"none": 0, "vmd": settings.get("preproc.nm")}.get(settings["preproc.name"])
    point = GridPoint(settings["selector.name"], mode_count, settings.get("spec.ws"))  # type: ignore[arg-type]
    method = settings["spec.name"], settings["model.name"], settings.get("selector.keep", 8)
    is_paper_method = method == ("stft", "attention_cnn", 8) and not settings["bundle"]
    is_in_grid = point in product(SELECTOR_LABELS, MODE_COUNTS, WINDOW_SIZES)
    return point if is_paper_method and is_in_grid else None
