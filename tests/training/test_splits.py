import json

import numpy as np
import pytest
from helpers.simulated_recordings import DEVICES, simulate_recording
from helpers.training import ROOT, simulate_batch, write_dataset_directory
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from chirpmark import ChirpmarkError
from chirpmark.datasets.augmentation import Augmentation
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.data_description import describe_data
from chirpmark.training.recordings import list_rejected_bursts
from chirpmark.training.splits import create_splits

SMALL = ["dataset.devices=3", "dataset.bursts_per_device=23"]


@pytest.fixture
def build_config(tmp_path):
    def build_from_overrides(*overrides):
        with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            settings = compose("config", [*overrides, f"paths.cache={tmp_path}/cache"])
        return ExperimentConfig(OmegaConf.to_container(settings, resolve=True))

    return build_from_overrides


def get_sources(splits):
    return {name: split.get_column("source").tolist() for name, split in splits.items()}


def test_rejection_precedes_the_limit_and_the_split(tmp_path, build_config):
    batch = simulate_batch(2, 40)
    batch.data[:5] = batch.data[60:] = 0
    overrides = write_dataset_directory(tmp_path / "data", batch)
    splits = create_splits(build_config(*overrides, "dataset.bursts_per_device=20"))
    assert get_sources(splits)["test"] == [
        f"sim0{device}/bursts.npy#{start + row}"
        for device, start in ((1, 21), (2, 16))
        for row in range(4)
    ]
    assert len(list_rejected_bursts(splits)) == 25


def test_a_device_with_too_few_usable_bursts_stops_the_run(tmp_path, build_config):
    batch = simulate_batch(2, 20)
    batch.data[25:] = 0
    with pytest.raises(ChirpmarkError, match=r"sim02: 4/0/1.*dataset\.radio"):
        create_splits(build_config(*write_dataset_directory(tmp_path / "data", batch)))


def test_a_device_whose_test_bursts_are_all_rejected_stops_the_run(tmp_path, build_config):
    overrides = write_dataset_directory(tmp_path / "data", simulate_batch(2, 20))
    batch = simulate_batch(2, 5, "another_day")
    batch.data[5:] = 0
    write_dataset_directory(tmp_path / "test", batch)
    with pytest.raises(ChirpmarkError, match=r"dataset\.test_path.*sim02"):
        create_splits(build_config(*overrides, f"dataset.test_path={tmp_path}/test"))


def test_the_test_split_has_its_own_limit(tmp_path, build_config):
    overrides = write_dataset_directory(tmp_path / "data", simulate_batch(2, 20))
    write_dataset_directory(tmp_path / "test", simulate_batch(2, 30, "another_day"))
    overrides += [f"dataset.test_path={tmp_path}/test", "dataset.bursts_per_device=10"]
    assert len(create_splits(build_config(*overrides))["test"].rows) == 60
    limited = create_splits(build_config(*overrides, "dataset.test_bursts_per_device=7"))
    assert [len(split.rows) for split in limited.values()] == [18, 2, 14]


def test_the_simulated_test_split_is_the_same_along_a_learning_curve(build_config):
    overrides = ["dataset.devices=2", "dataset.test_path=another_day"]
    overrides += ["dataset.test_bursts_per_device=15"]
    first, second = (
        create_splits(build_config(*overrides, f"dataset.bursts_per_device={count}"))["test"]
        for count in (10, 20)
    )
    assert len(first.rows) == 30
    assert np.array_equal(first.get_column("digest"), second.get_column("digest"))


def test_trimmed_and_converted_recordings_stay_out_of_the_test_split(tmp_path, build_config):
    for index, label in enumerate("ab"):
        raw = np.frombuffer(simulate_recording(DEVICES[index], 10, index), np.uint8)
        fresh = simulate_recording(DEVICES[index], 2, 10 + index)
        converted = ((raw.astype(np.float32) - 127) / 128).tobytes()
        files = {"data/{}/1.cu8": raw.tobytes(), "test/{}/fresh.cu8": fresh}
        files |= {"test/{}/trimmed.cu8": raw[2000:].tobytes(), "test/{}/converted.cf32": converted}
        for name, content in files.items():
            (path := tmp_path / name.format(label)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    overrides = ["dataset=folder", "dataset.radio.sample_rate_hz=2.4e6", "dataset.radio.sf=7"]
    overrides += ["dataset.radio.bandwidth_hz=125e3", f"dataset.test_path={tmp_path}/test"]
    splits = create_splits(build_config(*overrides, f"dataset.path={tmp_path}/data"))
    sources = get_sources(splits)["test"]
    assert len(sources) == 4 and all("fresh" in source for source in sources)

    config = build_config(*overrides, f"bundle={tmp_path}")
    fitted = (
        np.concatenate([splits[k].get_column(name) for k in ("train", "val")])
        for name in ("digest", "signature")
    )
    assert get_sources(create_splits(config, ["a", "b"], *fitted))["test"] == sources


@pytest.mark.parametrize("gain", [1, 0.3])
def test_the_same_bursts_under_two_labels_are_an_error(tmp_path, build_config, gain):
    batch = simulate_batch(2, 20, snr_db=40)
    batch.data[20:23] = gain * batch.data[:3]
    with pytest.raises(ChirpmarkError, match=r"3 bursts.*sim02/bursts.npy#0.*sim01/bursts.npy#0"):
        create_splits(build_config(*write_dataset_directory(tmp_path / "data", batch)))


def test_a_file_beside_the_device_directories_is_named(tmp_path, build_config):
    overrides = write_dataset_directory(tmp_path / "data", simulate_batch(2, 10))
    (tmp_path / "data/notes.txt").write_text("Not samples.")
    assert len(create_splits(build_config(*overrides))["test"].rows) == 4
    (tmp_path / "data/shed.cu8").write_bytes(bytes(100))
    with pytest.raises(ChirpmarkError, match=r"shed\.cu8"):
        create_splits(build_config(*overrides))


def test_kfold_tests_every_burst_once_in_contiguous_blocks(build_config):
    tested, metadata = [], set()
    for fold in range(4):
        config = build_config(
            *SMALL, "dataset.split=kfold", "dataset.folds=4", f"dataset.fold={fold}"
        )
        sources = get_sources(splits := create_splits(config))
        assert len({*sources["train"], *sources["val"], *sources["test"]}) == 69
        assert sum(map(len, sources.values())) == 69
        indices = [int(s.partition("#")[2]) for s in sources["test"] if "sim02" in s]
        assert (np.diff(indices) == 1).all()
        tested += sources["test"]
        metadata.add(json.dumps(describe_data(config, splits)))
    assert len(tested) == len(set(tested)) == 69 and len(metadata) == 1


def test_session_leaves_one_recording_out(build_config):
    names = ["first_day", "another_day", "another_room"]
    for fold, name in enumerate(names):
        overrides = (
            f"dataset.path=[{','.join(names)}]",
            "dataset.split=session",
            f"dataset.fold={fold}",
        )
        sources = get_sources(create_splits(build_config(*SMALL, *overrides)))
        assert len(sources["test"]) == 69 and all(name in s for s in sources["test"])
        assert not any(name in s for s in sources["train"] + sources["val"])


@pytest.mark.parametrize(
    ("overrides", "parameter"),
    [
        ("dataset.split=kfold dataset.fold=5", "dataset.fold"),
        ("dataset.fold=1", "dataset.split"),
        ("dataset.split=session", "dataset.path"),
        ("dataset.split=kfold dataset.test_path=another_day", "dataset.test_path"),
    ],
)
def test_inconsistent_folds_are_rejected(build_config, overrides, parameter):
    with pytest.raises(ChirpmarkError, match=parameter):
        build_config(*overrides.split())


@pytest.mark.parametrize(("snr_band", "expected"), [("sampled", 0.01), ("signal", 0.08)])
def test_augmentation_snr_refers_to_its_band(snr_band, expected):
    batch = simulate_batch(2, 4, snr_db=200)
    augmentation = Augmentation(1, [20, 20], snr_band=snr_band)
    noise = augmentation.augment_batch(batch, np.random.default_rng(0)).data - batch.data
    ratios = np.mean(np.abs(noise) ** 2, axis=1) / np.mean(np.abs(batch.data) ** 2, axis=1)
    np.testing.assert_allclose(ratios, expected, rtol=0.05)
