import shlex

import numpy as np
import pytest
from scipy import stats

from chirpmark.report.intervals import compute_wilson_interval
from chirpmark.report.paper_grid import (
    find_paper_grids,
    format_missing_commands,
    select_table_points,
)
from chirpmark.report.results import group_runs, summarize_best_group
from chirpmark.report.sections import compare_with_best
from chirpmark.report.sweep_axes import find_sweep_axes
from chirpmark.runs.run_directory import find_runs


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("overrides", "options", "expected"),
    [
        (["false_alarm=0.05"], {}, "false_alarm=0.05"),
        (["bundle=other"], {}, "bundle=other"),
        (["dataset.snr_db=20"], {}, "dataset.snr_db=20"),
        ([], {"identity": {"bundle": "abcd"}}, "bundle.digest=abcd"),
        ([], {"identity": {"preproc.code": "abcd"}}, "preproc.code.digest=abcd"),
        ([], {"identity": {"code": "abcd"}}, "code.digest=abcd"),
        ([], {"data": {"digest": "abcd"}}, "data.digest=abcd"),
    ],
)
def test_runs_with_different_identity_are_not_pooled(
    create_run, seed, overrides, options, expected
):
    runs = [create_run(), create_run(f"seed={seed}", *overrides, **options)]
    (results,) = group_runs(runs)
    assert [group.runs for group in results.groups] == [runs[:1], runs[1:]]
    assert expected in results.groups[1].name and expected not in results.groups[0].name


def test_seeds_are_pooled_once_each(create_run):
    runs = [create_run(f"seed={s}", f"paths.cache=c{s}", accuracy=0.5 + s / 8) for s in range(3)]
    ((group,),) = [results.groups for results in group_runs([*runs, runs[0]])]
    scores = [run.metrics["test/accuracy"] for run in runs]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert group.estimate_score("accuracy")[1:] == pytest.approx(tuple(expected))


def test_repeat_with_other_results_is_kept(create_run):
    (results,) = group_runs([create_run(accuracy=0.9), create_run(accuracy=0.2)])
    assert len({group.name for group in results.groups}) == 2


@pytest.mark.parametrize("split", ["kfold", "session"])
def test_folds_add_bursts_and_seeds_do_not(create_run, split):
    runs = [
        create_run(f"dataset.split={split}", f"dataset.fold={fold}", f"seed={seed}", accuracy=1)
        for fold in range(3)
        for seed in range(2)
    ]
    ((group,),) = [results.groups for results in group_runs(runs)]
    assert (group.folds, group.seeds) == ([0, 1, 2], [0, 1])
    assert group.estimate_score("balanced_accuracy") == pytest.approx(
        compute_wilson_interval(1, 3 * 160)
    )


@pytest.mark.parametrize(("proportion", "trial_count"), [(0.425, 40), (0.99, 1000)])
def test_wilson_bounds_solve_score_equation(proportion, trial_count):
    bounds = np.array(compute_wilson_interval(proportion, trial_count)[1:])
    z_scores = (proportion - bounds) / np.sqrt(bounds * (1 - bounds) / trial_count)
    assert z_scores == pytest.approx([1.959964, -1.959964])


def test_best_setting_is_selected_on_mean_validation(create_run):
    runs = [
        create_run("preproc.nm=2", "seed=0", validation=0.9, accuracy=1),
        create_run("preproc.nm=2", "seed=1", validation=0.1, accuracy=1),
        create_run("preproc.nm=3", "seed=0", validation=0.7, accuracy=0),
        create_run("preproc.nm=3", "seed=1", validation=0.5, accuracy=0),
    ]
    name, metrics = summarize_best_group(runs)
    assert "nm=3" in name
    assert (metrics["val/balanced_accuracy"], metrics["test/accuracy"]) == (0.6, 0)
    (grid,) = find_paper_grids(*group_runs(runs))
    assert select_table_points(grid) == [("lbp", 3, 256)]


def test_only_groups_with_equal_data_are_compared(create_run):
    runs = [
        create_run(f"dataset.snr_db={snr_db}", f"preproc.nm={nm}", validation=nm / 10)
        for snr_db in (10, 20)
        for nm in (2, 3)
    ]
    (results,) = group_runs(runs)
    pairs = [
        (group.runs, reference.runs) for group, (reference, _) in compare_with_best(results).items()
    ]
    assert pairs == [([runs[0]], [runs[1]]), ([runs[2]], [runs[3]])]


@pytest.mark.parametrize(
    ("settings", "expected_sizes"),
    [
        ([[]], []),
        ([["experiment=paper"]], [1]),
        ([["model.fit.lr=0.1"], ["model.fit.lr=0.2", "preproc.nm=2"]], []),
        ([["preproc.nm=7"], ["preproc.nm=8"], ["spec.ws=64"]], []),
        ([["preproc.nm=2"], ["spec.ws=128"], ["model.name=shen_resnet"]], [2]),
    ],
)
def test_paper_table_contains_only_grid_runs(create_run, settings, expected_sizes):
    (results,) = group_runs([create_run(*overrides) for overrides in settings])
    assert list(map(len, find_paper_grids(results))) == expected_sizes


def test_missing_commands_complete_paper_grid(create_run):
    (results,) = group_runs([create_run("dataset.devices=4", f"preproc.nm={n}") for n in (3, 4)])
    points = []
    for command in format_missing_commands(*find_paper_grids(results)):
        overrides = dict(word.split("=") for word in shlex.split(command)[3:])
        assert overrides.keys() == {"dataset.devices", "preproc", "spec.ws", "selector", "seed"}
        preprocs, windows = overrides["preproc"].split(","), overrides["spec.ws"].split(",")
        points += [(preproc, ws, overrides["selector"]) for preproc in preprocs for ws in windows]
    assert len(points) == len(set(points)) == 18 and ("vmd4", "256", "lbp") not in points


def test_each_swept_setting_has_an_axis(create_run):
    runs = [
        create_run(
            f"model.fit.lr={lr}", f"augment.copies={copies}", "dataset.devices=4", f"seed={seed}"
        )
        for lr in (0.1, 0.01)
        for copies in (1, 2)
        for seed in (0, 1)
    ]
    axes = find_sweep_axes(group_runs(runs)[0].groups)
    assert [axis.key for axis in axes] == ["model.fit.lr", "augment.copies"]
    assert {label: [value for value, _ in points] for label, points in axes[0].lines.items()} == {
        "augment.copies=1": [0.1, 0.01],
        "augment.copies=2": [0.1, 0.01],
    }


def test_identity_model_is_named_lda(release_v1):
    (results,) = group_runs(find_runs([release_v1 / "sweep"]))
    assert [g.name for g in results.groups] == ["phase cfo=false, lda", "phase cfo=true, lda"]
