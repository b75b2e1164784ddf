import os
import re
import shlex
from collections import Counter
from unittest.mock import patch

import pytest
from helpers.training import (
    PHASE,
    ROOT,
    TINY,
    TINY_CNN,
    list_mlflow_runs,
    read_csv_rows,
    read_metrics,
    read_run_record,
    run_cli,
    run_training,
    serve_mlflow,
)
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from chirpmark import ChirpmarkError
from chirpmark.cli.train import train
from chirpmark.runs.run_directory import find_runs

_FEW = [*TINY, "dataset.devices=2", "dataset.bursts_per_device=20"]
_CNN = [*TINY_CNN, "trainer.max_epochs=2"]
_SWEEP = ["-m", *_FEW, *_CNN[1:], "spec.ws=64,128"]
_PHASE_SWEEP = ["-m", *_FEW, *PHASE, "dataset.seed=0,1"]
_DDP = "trainer.accelerator=cpu", "trainer.devices=2", "trainer.strategy=ddp"


@pytest.mark.slow
def test_sweep_computes_vmd_once_per_mode_count_and_shares_a_time_unit(project):
    sweep = run_training(project, *_SWEEP, "preproc.nm=2,3,4,5")
    jobs = [sweep / str(number) for number in range(8)]
    _, (parent, *children) = list_mlflow_runs(f"sqlite:///{project}/mlflow.db")

    computed = Counter(name for job in jobs for name in read_run_record(job)["computed"])
    # One entry for training, and one for the noisy copies that calibrate the thresholds.
    assert (computed["vmd"], computed["test_vmd"], computed["stft"]) == (2 * 4, 4, 2 * 8)
    assert {run.info.status for run in [parent, *children]} == {"FINISHED"}
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    names = {f"ws={ws} nm={nm}" for ws in (64, 128) for nm in (2, 3, 4, 5)}
    assert {run.info.run_name for run in children} == names
    logged = [run.data.metrics for run in children] + [read_metrics(job) for job in jobs]
    units_s = [scores["time/model_s"] / scores["time_norm/model"] for scores in logged]
    assert units_s == pytest.approx([units_s[0]] * 16)
    keys = "val/balanced_accuracy", "time/model_s"
    *scores, best = ([run.data.metrics[key] for key in keys] for run in [*children, parent])
    assert (
        best in scores and best[0] == max(scores)[0] and "nm=" in parent.data.tags["best_setting"]
    )


def test_paper_grid_has_twenty_distinct_runs():
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        params = compose("config", ["experiment=paper"], True).hydra.sweeper.params
        parsed = OverridesParser.create().parse_overrides([f"{k}={v}" for k, v in params.items()])
        (jobs,) = BasicSweeper.split_arguments(parsed, None)
        configs = [compose("config", ["experiment=paper", *job]) for job in jobs]
    settings = {(c.preproc.get("nm"), c.spec.ws, c.selector.name) for c in configs}
    assert len(configs) == len(settings) == 20
    protocols = {(c.dataset.split, c.model.fit.epochs, c.augment.copies) for c in configs}
    assert protocols == {("random", 180, 0)}


@pytest.mark.slow
def test_failed_job_is_reported_while_other_jobs_finish(project, capsys):
    with pytest.raises(SystemExit) as raised:
        run_training(project, "-m", *_FEW, *PHASE, "dataset.snr_db=loud,40,1e9")
    _, runs = list_mlflow_runs(f"sqlite:///{project}/mlflow.db")

    assert [run.info.status for run in runs] == ["FAILED", "FAILED", "FINISHED", "FAILED"]
    stderr = capsys.readouterr().err
    assert stderr.index("got 'loud'") < stderr.index("Finished: dataset.snr_db=40")
    assert "2 of 3 jobs failed" in stderr and raised.value.code == 1


@pytest.mark.slow
def test_resumed_sweep_keeps_finished_jobs_and_continues_the_others(project, monkeypatch):
    monkeypatch.chdir(project)
    arguments = "-m", *_FEW, *TINY_CNN, "trainer.max_epochs=3", "seed=0,1,2"
    stop = "{_target_:helpers.callbacks.PressCtrlC,seed:1,epoch:2}"
    with pytest.raises(KeyboardInterrupt):
        run_training(project, *arguments, f"trainer.callbacks=[{stop}]", name="sweep")
    finished = (project / "sweep/0/predictions.csv").stat()
    with pytest.raises(ChirpmarkError, match=r"resume=.*seed=0,1,2"):
        train([*arguments, "preproc.nm=2", "resume=sweep"])
    with pytest.raises(ChirpmarkError, match="resume=sweep"):
        train([*_FEW, "resume=sweep"])

    # This callback would interrupt the second job again if it started from its first epoch.
    stop = "{_target_:helpers.callbacks.PressCtrlC,seed:1,epoch:0}"
    train([*arguments, f"trainer.callbacks=[{stop}]", "resume=sweep"])

    runs = find_runs([])
    assert [(run.seed, len(run.record["history"])) for run in runs] == [(0, 3), (1, 3), (2, 3)]
    assert (project / "sweep/0/predictions.csv").stat().st_mtime_ns == finished.st_mtime_ns
    client, tracked = list_mlflow_runs(f"sqlite:///{project}/mlflow.db")
    assert Counter(run.info.status for run in tracked) == {"KILLED": 2, "FINISHED": 4}
    tags = [client.get_run(run.record["mlflow_run"]).data.tags for run in runs]
    assert {tag["mlflow.parentRunId"] for tag in tags} == {tracked[3].info.run_id}

    copy = run_training(project, *arguments, "resume=sweep", name="copy")
    assert [run.record for run in find_runs([copy])] == [run.record for run in runs]


@pytest.mark.slow
def test_resumed_sweep_detects_an_edited_config_file(project, capsys):
    (file := project / "conf/experiment/user.yaml").parent.mkdir(parents=True)
    content = "# @package _global_\ndefaults: [phase, _self_]\ndataset: {seed: %d}\n"
    arguments = "-m", "-cd", "conf", *_FEW, "experiment=user", "robustness=false"
    file.write_text(content % 0)
    run_training(project, *arguments)
    file.write_text(content % 1)
    with pytest.raises(SystemExit):
        run_training(project, *arguments, "resume=run")
    assert "dataset.seed=0" in capsys.readouterr().err


@pytest.mark.slow
def test_documented_optuna_search_maximizes_validation_accuracy(project):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    page = (ROOT / "docs/configuration.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^chirpmark train (.*sweeper=optuna.*)", page, re.MULTILINE)
    arguments = *shlex.split(line), *_FEW, *_CNN[1:], "hydra.sweeper.n_trials=3"
    sweep = run_training(project, *arguments, "hydra.sweeper.sampler.seed=0")

    runs, result = find_runs([sweep]), OmegaConf.load(sweep / "optimization_results.yaml")
    accuracies = [run.metrics["val/balanced_accuracy"] for run in runs]
    assert len({run.record["config"]["model"]["fit"]["lr"] for run in runs}) == 3
    assert result.best_value == max(accuracies) > min(accuracies)
    with pytest.raises(ChirpmarkError, match=r"hydra\.sweeper\.storage"):
        run_training(project, *arguments, "hydra.sweeper.storage=sqlite:///s.db", name="stored")


def assert_equal_predictions(sweep, expected_sweep):
    for job in "01":
        actual, expected = (
            read_csv_rows(d / job / "predictions.csv") for d in (sweep, expected_sweep)
        )
        assert [row["device"] for row in actual] == [row["device"] for row in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        ("submitit_local", []),
        ("ray", ["+hydra.launcher.ray.init={include_dashboard:false,num_cpus:1}"]),
    ],
)
def test_launcher_gives_the_same_predictions(project, launcher, options):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    uri, directory = f"sqlite:///{project}/mlflow.db", project / launcher
    directory.mkdir()
    arguments = *_PHASE_SWEEP, f"hydra/launcher={launcher}", *options, "hydra.sweep.dir=sweep"
    run_cli(directory, "train", *arguments, env={"MLFLOW_TRACKING_URI": uri})
    client, runs = list_mlflow_runs(uri)

    assert_equal_predictions(directory / "sweep", run_training(project, *_PHASE_SWEEP))
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert "model" in {artifact.path for artifact in client.list_artifacts(runs[-1].info.run_id)}


@pytest.mark.slow
def test_tracking_server_receives_parallel_jobs_and_its_failure_loses_nothing(
    project, capsys, monkeypatch
):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    expected_sweep = run_training(project, *_SWEEP, name="basic")
    with serve_mlflow(project) as (uri, server_pid):
        arguments = *_SWEEP, "hydra/launcher=joblib", "hydra.sweep.dir=sweep"
        run_cli(project, "train", *arguments, env={"MLFLOW_TRACKING_URI": uri})
        client, runs = list_mlflow_runs(uri)

        assert_equal_predictions(project / "sweep", expected_sweep)
        assert [run.info.status for run in runs] == ["FINISHED"] * 6
        assert "model" in {file.path for file in client.list_artifacts(runs[-1].info.run_id)}

        kill = f"{{_target_:helpers.callbacks.KillProcessGroup,pid:{server_pid}}}"
        overrides = f"trainer.callbacks=[{kill}]", f"tracking.uri={uri}"
        run = run_training(project, *_FEW, *_CNN, *overrides)

    assert "Tracking failed" in capsys.readouterr().err
    assert read_metrics(run)["train/epochs"] == 2 and (run / "model/bundle.json").exists()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("//", "//me:hunter2@"))
    with pytest.raises(ChirpmarkError, match=r"tracking\.uri") as raised:
        run_training(project, *_FEW, "paths.cache=unused", name="unreachable")
    assert "hunter2" not in str(raised.value) and not (project / "unused").exists()


@pytest.mark.slow
def test_only_rank_zero_saves_a_closed_form_model(project):
    with patch.dict(os.environ, LOCAL_RANK="1"):
        run_training(project, *_FEW, *PHASE, *_DDP)
    assert [path.name for path in (project / "run").iterdir()] == [".hydra"]

    assert (run_training(project, *_FEW, *PHASE, *_DDP) / "model/bundle.json").exists()


@pytest.mark.slow
def test_ddp_counts_every_test_burst_once(project):
    overrides = *TINY, "dataset.bursts_per_device=35", "hydra.run.dir=run"
    run_cli(project, "train", *overrides, *_CNN, *_DDP)
    sources = [row["source"] for row in read_csv_rows(project / "run/predictions.csv")]
    _, (run,) = list_mlflow_runs(f"sqlite:///{project}/mlflow.db")

    assert len(sources) == len(set(sources)) == read_metrics(project / "run")["test/bursts"] == 21
    assert run.info.status == "FINISHED"
