import shlex
import signal
from contextlib import chdir

import numpy as np
import pytest
from helpers.training import (
    PHASE,
    QUICK,
    SMALL,
    TINY,
    TINY_CNN,
    read_metrics,
    run_cli,
    run_training,
    simulate_batch,
    start_cli,
    write_dataset_directory,
)

from chirpmark import ChirpmarkError
from chirpmark.runs.run_directory import find_runs
from chirpmark.training.composition import compose_settings
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.model_builder import validate_model_settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("preproc.nm=0", "preproc.nm"),
        ("preproc.nm=many", "preproc.nm"),
        ("preproc.mn=3", "preproc.mn"),
        ("+preproc.color=red", "color"),
        ("preproc=wavelet", "preproc/wavelet"),
        ("spec.ws=9000", "spec.ws"),
        ("spec.scale=cubic", "spec.scale"),
        ("selector.keep=33", "selector.keep"),
        ("+color=red", "color"),
        ("seed=-1", "seed"),
        ("trainer.max_epochs=0", "max_epochs"),
        ("+trainer.color=red", "color"),
        ("trainer.accelerator=abacus", "abacus"),
        ("trainer.callbacks=[{_target_:builtins.dict}]", "trainer.callbacks"),
        ("trainer.callbacks=[{_target_:chirpmark.Missing}]", "chirpmark.Missing"),
        ("trainer.logger=csv", "trainer.logger"),
        ("model.fit.lr=fast", "model.fit.lr"),
        ("model.conv=slow", "model.conv"),
        ("spec=none", "spec="),
        ("preproc=phase", "experiment=phase"),
        ("dataset=folder", "dataset.path"),
        ("dataset=shen dataset.path=nowhere.h5", "nowhere.h5"),
        ("dataset.path=recordings", "dataset.path"),
        ("bundle=nowhere", "nowhere"),
        ("dataset.devices=[sim01]", "sim01: 28/4/8"),
        ("dataset.bursts_per_device=6", "sim03: 4/1/1"),
        ("dataset.bursts_per_device=9000000", "bursts_per_device"),
        ("dataset.unknown=[nobody]", "nobody"),
        ("dataset.radio.sf=13", "radio.sf"),
        ("dataset.unknown=[é]", "dataset.unknown="),
        ("seed=0,1", "--multirun"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_invalid_setting_is_named_before_preprocessing(project, overrides, message):
    small = [] if overrides.startswith("dataset=") else SMALL
    with pytest.raises(ChirpmarkError) as raised:
        run_training(project, *small, *overrides.split())
    assert message in str(raised.value)
    assert not list(project.glob(".chirpmark/cache/vmd-*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"---\nseed: 1\n", "@package _global_"),
        (b"seed: 1\n# @package _global_\n", "@package _global_"),
        (b"# @package _global_\nsead: 1\n", "sead"),
        (b"# @package _global_\nspec:\n\tws: 128\n", "line 3"),
        (b"# @package _global_\n# caf\xe9\n", "UTF-8"),
    ],
)
def test_invalid_user_yaml_raises(project, content, message):
    (project / "conf/experiment").mkdir(parents=True)
    (project / "conf/experiment/user.yaml").write_bytes(content)
    with pytest.raises(ChirpmarkError, match=message):
        run_training(project, "-cd", "conf", "experiment=user", *SMALL)


@pytest.mark.parametrize(
    "header",
    [
        b"---\n# @package _global_\n",
        b"# @package _global_\n---\n",
        b"--- # @package _global_\n",
        b"%YAML 1.1\n---\n\n#@package _global_\n",
        b"\xef\xbb\xbf# @package _global_\r\n",
        b"# A long license.\n" * 40 + b"# @package _global_\n",
    ],
    ids=["after_marker", "before_marker", "on_marker", "directive", "byte_order_mark", "comments"],
)
def test_package_header_is_found_anywhere_before_the_content(tmp_path, header):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/user.yaml").write_bytes(header + b"seed: 7\n")
    settings = compose_settings(["experiment=user"], tmp_path)
    assert settings["seed"] == 7 and "experiment" not in settings


@pytest.mark.slow
def test_closed_pipe_gives_the_status_of_sigpipe(tmp_path):
    process = start_cli(tmp_path, "cache")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 128 + signal.SIGPIPE


@pytest.mark.slow
def test_malformed_file_gives_one_line_and_status_2(tmp_path):
    (tmp_path / "bad.h5").write_bytes(b"not hdf5")
    stdout, stderr = run_cli(tmp_path, "train", "dataset=shen", "dataset.path=bad.h5", status=2)
    assert not stdout and len(stderr.splitlines()) == 1 and "bad.h5" in stderr


def test_symbol_mismatch_names_dataset_radio(project):
    data = write_dataset_directory(project / "data", simulate_batch(count=12))
    with pytest.raises(ChirpmarkError, match=r"dataset\.radio"):
        run_training(project, *data, *QUICK, "dataset.radio.symbols=[5,70,5,70,5,70,5,70]")


@pytest.mark.parametrize("name", ["my data", "a,b", "x=1", "données (1)", "it's", "2024", "[a,b]"])
def test_paths_need_no_hydra_quoting(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    settings = compose_settings(["dataset=folder", f"dataset.path={name}", f"bundle={name}"])
    assert settings["dataset"]["path"] == settings["bundle"] == name


@pytest.mark.slow
def test_training_works_in_directories_with_special_characters(tmp_path, capsys):
    directory, name = tmp_path / "why?a=b %20 #[x]{y}*", "it's 2024, x=1 (é)?%20"
    write_dataset_directory(directory / name, simulate_batch(count=12, sf=5))
    overrides = "dataset=folder", f"dataset.path={name}", "dataset.radio.sf=5", "preproc=none"
    run = run_training(directory, *overrides, *TINY_CNN, "trainer.max_epochs=1", name=f"{name} run")

    assert read_metrics(run)["test/bursts"] == 6 and list(tmp_path.iterdir()) == [directory]
    assert (directory / "mlflow.db").exists() and any(
        directory.glob("mlartifacts/*/*/metrics.json")
    )
    stdout, stderr = capsys.readouterr()
    assert shlex.split(stdout.splitlines()[-1]) == ["Next:", "chirpmark", "report", run.name]
    with chdir(directory):
        assert [record.directory.name for record in find_runs([])] == [run.name]
    assert "Tracking failed" not in stderr


@pytest.mark.slow
def test_existing_outputs_are_never_overwritten(project):
    run = run_training(project, *TINY, *PHASE)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(ChirpmarkError, match=r"metrics\.json"):
        run_training(project, *TINY, *PHASE, "seed=1")
    assert before == {file: file.read_bytes() for file in before}

    (project / "user/model").mkdir(parents=True)
    np.save(project / "user/model/weights.npy", [1])
    with pytest.raises(ChirpmarkError, match="model"):
        run_training(project, *TINY, *PHASE, name="user")


@pytest.mark.parametrize("is_override", [True, False])
def test_password_is_rejected_before_any_write(tmp_path, capsys, is_override):
    uri = "http://me:hunter2@127.0.0.1:1"
    (tmp_path / "conf/experiment").mkdir(parents=True)
    if not is_override:
        content = f"# @package _global_\ntracking: {{uri: '{uri}'}}\n"
        (tmp_path / "conf/experiment/user.yaml").write_text(content)
    arguments = ["-m", f"tracking.uri={uri}"] if is_override else ["-cd", "conf", "experiment=user"]
    with pytest.raises(ChirpmarkError, match="password") as raised:
        run_training(tmp_path, *arguments)

    assert "hunter2" not in "".join([str(raised.value), *capsys.readouterr()])
    assert [path.name for path in tmp_path.iterdir()] == ["conf"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.gallery.name=neighbours"],
        ["experiment=paper"],
        ["experiment=paper", "model=shen"],
    ],
)
def test_a_model_or_gallery_can_replace_the_configured_one(overrides):
    config = ExperimentConfig(compose_settings(overrides))
    validate_model_settings(config)
    assert config.model.get("attenuate_noise", False) == ("experiment=paper" not in overrides)
