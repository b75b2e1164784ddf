import numpy as np
import pytest
from helpers.training import (
    PHASE,
    ROOT,
    SMALL,
    TINY,
    TINY_CNN,
    list_mlflow_runs,
    read_csv_rows,
    read_metrics,
    read_run_record,
    run_training,
    simulate_batch,
    write_dataset_directory,
)
from safetensors.numpy import load_file
from sklearn import metrics as reference

from chirpmark import ChirpmarkError, load_dataset, load_model

pytestmark = pytest.mark.slow

_CNN = [*TINY_CNN, "trainer.max_epochs=2"]


def write_tiny_dataset(project, batch):
    return *write_dataset_directory(project / "data", batch), "dataset.radio.sf=5"


def test_default_method_learns_and_metrics_match_predictions(trained):
    metrics, predictions = read_metrics(trained), read_csv_rows(trained / "predictions.csv")
    y_true, y_pred = ([row[key] for row in predictions] for key in ("label", "device"))

    assert (metrics["train/bursts"], metrics["val/bursts"], metrics["test/bursts"]) == (84, 12, 24)
    assert metrics["test/accuracy"] == pytest.approx(reference.accuracy_score(y_true, y_pred))
    assert metrics["test/f_score"] == pytest.approx(
        reference.f1_score(y_true, y_pred, average="macro")
    )
    assert metrics["test/balanced_accuracy"] > 0.8
    stages = "align", "vmd", "spectrogram", "features", "selection", "model"
    seconds = [metrics[f"time/{stage}_s"] for stage in stages]
    assert metrics["time/total_s"] == pytest.approx(sum(seconds))
    assert metrics["time_norm/model"] == pytest.approx(seconds[-1] / min(seconds))


def test_run_prints_only_its_summary(trained):
    lines = (trained.parents[2] / "printed.txt").read_text().splitlines()
    assert len(lines) == 11, lines
    assert "simulated" in lines[1]


def test_run_is_tracked_in_mlflow(trained):
    client, (run,) = list_mlflow_runs(f"sqlite:///{trained.parents[2]}/mlflow.db")

    assert run.info.status == "FINISHED"
    assert run.data.params["preproc.nm"] == "4"
    assert read_metrics(trained).items() <= run.data.metrics.items()
    assert run.data.tags["data.digest"] == read_run_record(trained)["data"]["digest"]
    assert len(client.get_metric_history(run.info.run_id, "val/loss_by_epoch")) == 12
    artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert {"config.yaml", "confusion.png", "tiles.png", "model"} <= artifacts


def test_cold_and_warm_cache_give_identical_predictions(project):
    cold = run_training(project, *TINY, *_CNN, name="cold")
    warm = run_training(project, *TINY, *_CNN, name="warm")
    recomputed = run_training(project, *TINY, *_CNN, "paths.cache=other", name="again")
    other = run_training(project, *TINY, *_CNN, "seed=1", name="other seed")

    assert "vmd" in read_run_record(cold)["computed"] and read_run_record(warm)["computed"] == []
    assert read_metrics(warm)["time/vmd_s"] == read_metrics(cold)["time/vmd_s"]
    expected = read_csv_rows(cold / "predictions.csv")
    assert (
        read_csv_rows(warm / "predictions.csv")
        == read_csv_rows(recomputed / "predictions.csv")
        == expected
    )
    assert read_csv_rows(other / "predictions.csv") != expected


@pytest.mark.parametrize(
    "method", [[*_CNN, "augment=noise", "preproc.nm=auto"], [*PHASE, "preproc.cfo=true"]]
)
def test_test_bursts_do_not_affect_the_bundle(project, method):
    # One invalid burst in each run keeps the boundaries of the splits equal.
    batch = simulate_batch(count=41, sf=5)
    batch.data[40] = np.nan
    first = run_training(project, *write_tiny_dataset(project, batch), *method, name="first")
    test_rows = np.flatnonzero(np.arange(len(batch)) % 41 >= 33)
    batch.data[test_rows] = 3 * np.roll(batch.data[test_rows], 8, axis=0)
    batch.data[[81, 33]] = batch.data[[33, 81]]  # The roll moved the invalid burst to row 81.
    second = run_training(project, *write_tiny_dataset(project, batch), *method, name="second")

    for name in "bundle.json", "arrays.safetensors":
        assert (first / "model" / name).read_bytes() == (second / "model" / name).read_bytes()
    assert read_csv_rows(first / "predictions.csv") != read_csv_rows(second / "predictions.csv")
    assert [row["source"] for row in read_csv_rows(second / "set_aside.csv")] == [
        "sim01/bursts.npy#33"
    ]


@pytest.mark.parametrize("method", [[*TINY_CNN, "trainer.max_epochs=4"], PHASE])
def test_shuffled_labels_give_chance_accuracy(project, method):
    batch = simulate_batch(count=120, sf=5)
    np.random.default_rng(0).shuffle(batch.data)
    run = run_training(project, *write_tiny_dataset(project, batch), *method)
    # Three standard deviations for 72 bursts.
    assert read_metrics(run)["test/accuracy"] == pytest.approx(1 / 3, abs=0.17)


def test_duplicate_bursts_never_span_splits(project):
    batch = simulate_batch(sf=5)
    batch.data[1::2] = batch.data[::2]
    overrides = *write_tiny_dataset(project, batch), *PHASE, "dataset.split=random"
    metrics = read_metrics(run_training(project, *overrides))

    assert [metrics[f"{split}/bursts"] for split in ("train", "val", "test")] == [42, 6, 12]
    with pytest.raises(ChirpmarkError, match=r"dataset\.test_path"):
        run_training(project, *TINY, *PHASE, "dataset.test_path=first_day", name="same")


def test_unknown_devices_are_excluded_from_training_and_scored(project):
    run = run_training(project, *SMALL, *PHASE, "dataset.unknown=[sim02]")
    predictions = read_csv_rows(run / "predictions.csv")
    is_unknown = [row["label"] == "sim02" for row in predictions]
    distances = [float(row["distance"]) for row in predictions]

    assert read_run_record(run)["devices"] == ["sim01", "sim03"]
    assert read_metrics(run)["test/auc"] == pytest.approx(
        reference.roc_auc_score(is_unknown, distances)
    )
    assert read_metrics(run)["test/auc"] > 0.9


@pytest.mark.parametrize(
    "method",
    [["model=lda"], ["preproc=none", "trainer.max_epochs=4"]],
)
def test_threshold_holds_under_channel_shift_and_preserves_labels(project, method):
    data = "dataset.devices=3", "dataset.bursts_per_device=150", "dataset.test_path=another_room"
    data += "dataset.radio.sf=5", "spec.ws=64", "spec.scale=linear", "augment=none"
    calibrated, uncalibrated = (
        run_training(
            project, *data, *method, "robustness=false", f"model.gallery.elsewhere={on}", name=on
        )
        for on in ("true", "false")
    )
    rejection_rate = read_metrics(calibrated)["test/false_alarms"]
    assert rejection_rate < min(0.06, read_metrics(uncalibrated)["test/false_alarms"])
    labels = (
        [row["device"] for row in read_csv_rows(run / "predictions.csv")]
        for run in (calibrated, uncalibrated)
    )
    assert next(labels) == next(labels)


def test_saved_bundle_enrolls_devices_without_training(project):
    first = run_training(project, *SMALL, *PHASE, name="first")
    new_devices = simulate_batch(devices=["sim04", "sim05"])
    is_early = np.arange(80) % 40 < 20
    write_dataset_directory(project / "enroll", new_devices[is_early])
    write_dataset_directory(project / "later", new_devices[~is_early])
    overrides = "dataset=folder", f"bundle={first}/model", "dataset.test_path=later"

    with pytest.raises(ChirpmarkError, match=r"sim04.*dataset\.enroll_path"):
        run_training(project, *overrides, name="invalid")
    run = run_training(project, *overrides, "dataset.enroll_path=enroll")

    assert read_metrics(run)["test/accuracy"] > 0.9 and "train/epochs" not in read_metrics(run)
    assert read_run_record(run)["config"]["preproc"]["name"] == "phase"
    before, after = (
        load_file(directory / "model/arrays.safetensors") for directory in (first, run)
    )
    assert all(np.array_equal(after[k], v) for k, v in before.items() if k.startswith("preproc/"))


def test_tested_bundle_keeps_its_error_rates_and_agrees_with_identify(project):
    first = run_training(
        project, *TINY, *PHASE, "false_alarm=0.5", "false_accept=0.2", name="first"
    )
    data = *TINY, "dataset.test_path=another_day", "dataset.test_bursts_per_device=20"
    bursts = load_dataset(*data, f"paths.cache={project}/cache", path_key="test_path")

    decisions = []
    for name, override, expected in ("same", [], 0.5), ("other", ["false_alarm=1e-6"], 1e-6):
        run = run_training(project, *data, *PHASE, f"bundle={first}", *override, name=name)
        bundle, config = load_model(run), read_run_record(run)["config"]
        assert (bundle.false_alarm, bundle.false_accept) == (expected, 0.2)
        assert (config["false_alarm"], config["false_accept"]) == (expected, 0.2)
        decisions.append([row["decision"] for row in read_csv_rows(run / "predictions.csv")])
        assert decisions[-1] == [prediction["decision"] for prediction in bundle.identify(bursts)]
    assert decisions[0].count("reject") > decisions[1].count("reject")


def test_validation_scores_after_enrollment_are_the_saved_classifiers(project):
    batch = simulate_batch(count=20, sf=5)
    write_dataset_directory(project / "enroll", simulate_batch(["sim04"], 20, sf=5))
    overrides = *write_tiny_dataset(project, batch), "dataset.enroll_path=enroll", *PHASE
    run = run_training(project, *overrides)

    val = batch[np.isin(np.arange(60) % 20, [14, 15])]
    devices = [prediction["device"] for prediction in load_model(run).identify(val)]
    assert read_metrics(run)["val/accuracy"] == np.mean(val.columns["label"] == devices)


def test_enrolled_only_classifies_among_the_enrolled_devices(project):
    new_devices = simulate_batch(devices=["sim04", "sim05"], sf=5)
    is_early = np.arange(80) % 40 < 20
    write_dataset_directory(project / "enroll", new_devices[is_early])
    write_dataset_directory(project / "later", new_devices[~is_early])
    overrides = *write_tiny_dataset(project, simulate_batch(count=20, sf=5)), *PHASE
    paths = "dataset.enroll_path=enroll", "dataset.test_path=later"
    run = run_training(project, *overrides, *paths, "dataset.enrolled_only=true")

    assert load_model(run).devices == read_run_record(run)["devices"] == ["sim04", "sim05"]
    assert read_metrics(run)["test/accuracy"] > 0.9 and "val/accuracy" not in read_metrics(run)


def test_converted_training_bursts_are_not_tested_with_a_saved_bundle(project):
    batch = simulate_batch(count=20, snr_db=40, sf=5)
    first = run_training(project, *write_tiny_dataset(project, batch), *PHASE, name="first")
    overrides = write_tiny_dataset(project, batch.with_data(batch.data * np.complex64(0.3j)))
    run = run_training(
        project,
        *overrides,
        "dataset.test_path=data",
        "dataset.path=null",
        f"bundle={first}",
        "robustness=false",
    )
    assert read_metrics(run)["test/bursts"] == read_metrics(first)["test/bursts"] == 12


def test_confound_baseline_detects_power_differences(project):
    batch = simulate_batch()
    batch.data[:] *= np.repeat([1, 10, 100], 40)[:, None]
    unequal_power = run_training(
        project, *write_dataset_directory(project / "data", batch), *PHASE, name="loud"
    )
    equal_power = run_training(project, *SMALL, *PHASE)
    assert (
        read_metrics(unequal_power)["shortcut/power"] == 1
        and read_metrics(equal_power)["shortcut/power"] < 0.7
    )


def test_accuracy_decreases_with_snr(project):
    run = run_training(project, *SMALL, "experiment=phase")
    curves = read_run_record(run)["robustness"]
    noisiest, *_, cleanest = (point["accuracy"] for point in curves["snr_db"])
    assert noisiest < 0.7 and cleanest > 0.95
    assert read_metrics(run)["test/accuracy_10db"] == noisiest
    assert curves["packets"][0]["accuracy"] == read_metrics(run)["test/balanced_accuracy"]


_OPTIONS = [
    f"{file.parent.name}={file.stem}"
    for group in ("augment", "selector")
    for file in sorted((ROOT / "conf" / group).glob("*.yaml"))
    if file.stem not in ("lbp", "noise", "hog_features")
    and (group, file.stem) != ("augment", "none")
]


@pytest.mark.parametrize(
    "option", [*_OPTIONS, "preproc=none", "preproc=none selector=none", "experiment=shen"]
)
def test_every_config_option_learns(project, tmp_path_factory, option):
    epochs = {"experiment=shen": 2, "augment=channel": 12}.get(option, 8)
    # The masks are scaled to these smaller images.
    option += " augment.masks={time:3,frequency:4}" * (option == "augment=masks")
    cache = f"paths.cache={tmp_path_factory.getbasetemp()}/options-cache"
    overrides = *TINY, *TINY_CNN, *option.split(), cache, f"trainer.max_epochs={epochs}"
    metrics = read_metrics(run_training(project, *overrides))
    assert metrics["test/accuracy"] > 0.6
    assert (metrics["train/bursts"], metrics["test/bursts"]) == (84, 24)


def test_default_method_on_real_bursts(project, real_data):
    data = (
        "dataset=heltec",
        f"dataset.path={real_data}/heltec/wired",
        "dataset.bursts_per_device=100",
    )
    run = run_training(project, *data, "robustness=false")
    assert read_metrics(run)["test/balanced_accuracy"] >= 0.95


def test_rejected_augmented_copy_is_not_reported(project):
    run = run_training(project, *TINY, *PHASE, "augment.copies=1", "augment.snr_db=[-30,-30]")
    assert read_metrics(run)["data/set_aside"] == 0
