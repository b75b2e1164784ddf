import numpy as np
import pytest
from helpers.files import create_burst_table, generate_noise, write_shen

from chirpmark import Batch, ChirpmarkError, Radio
from chirpmark.datasets.bursts import BurstFile
from chirpmark.datasets.shen import Shen
from chirpmark.extraction.inputs import read_inputs
from chirpmark.io.burst_writer import append_bursts
from chirpmark.io.read_options import ReadOptions


def read_dataset(path, **settings):
    return Batch.join(list(BurstFile(path=str(path), **settings).read(path)))


@pytest.fixture
def path(tmp_path):
    for seed, label in enumerate(["d10", "d9", "d10"]):
        append_bursts(
            tmp_path / "a.h5", create_burst_table(label, 2, seed=seed, cfo_hz=100.0 * seed)
        )
    return tmp_path / "a.h5"


def test_each_device_in_recording_order(path):
    batch = read_dataset(path)
    assert batch.radio == Radio()
    assert batch.columns["label"].tolist() == ["d9"] * 2 + ["d10"] * 4
    assert batch.columns["removed_hz"].tolist() == [100, 100, 0, 0, 200, 200]
    assert np.array_equal(
        batch.data, np.vstack([generate_noise(2, 8192, seed=s) for s in (1, 0, 2)])
    )
    (chunk,) = read_inputs([str(path)], ReadOptions(), Radio())
    same = chunk.batch[np.array([2, 3, 0, 1, 4, 5])]
    assert same.columns["source"].tolist() == batch.columns["source"].tolist()
    assert np.array_equal(same.data, batch.data)


def test_fewer_up_chirps_than_were_stored_but_not_more(path):
    assert np.array_equal(
        read_dataset(path, radio={"symbols": [0] * 6}).data, read_dataset(path).data[:, :6144]
    )
    with pytest.raises(ChirpmarkError, match=r"radio\.symbols"):
        read_dataset(path, radio={"symbols": [0] * 9})


def test_several_radios_need_a_choice(path):
    append_bursts(path, create_burst_table("d9", 1, seed=5, sf=8))
    with pytest.raises(ChirpmarkError, match="6 of SF7 at 125 kHz, 1 of SF8"):
        read_dataset(path)
    assert len(read_dataset(path, radio={"sf": 8})) == 1
    with pytest.raises(ChirpmarkError, match=r"dataset\.radio"):
        read_dataset(path, radio={"sf": 9})
    chunks = read_inputs([str(path)], ReadOptions(), Radio())
    assert [(chunk.batch.radio.sf, len(chunk.batch)) for chunk in chunks] == [(7, 6), (8, 1)]


def test_a_label_in_two_clusters_is_rejected(path):
    append_bursts(path, create_burst_table("d9", 1, seed=5, cfo_hz=8000.0))
    with pytest.raises(ChirpmarkError, match=r"'d9'.*\+100 Hz.*\+8000 Hz"):
        read_dataset(path)
    assert len(read_dataset(path, offsets=[["d9", 7000, 9000]])) == 5
    assert len(read_dataset(path, devices=["d10"])) == 7


@pytest.mark.parametrize("offsets", ["some", [["a", 1]], [["a", 2, 1]], [["a", "x", 1]], 5])
def test_malformed_offsets(offsets):
    with pytest.raises(ChirpmarkError, match=r"dataset\.offsets"):
        BurstFile(offsets=offsets)


def test_the_wrong_kind_of_hdf5_file_names_the_right_data_set(path, tmp_path):
    with pytest.raises(ChirpmarkError, match="dataset=shen"):
        read_dataset(write_shen(tmp_path / "b.h5", generate_noise(1, 8192), [1]))
    with pytest.raises(ChirpmarkError, match="dataset=bursts"):
        next(Shen().read(path))
