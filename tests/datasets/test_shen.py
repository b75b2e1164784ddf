import h5py
import numpy as np
import pytest
from helpers.files import generate_noise, write_shen
from hypothesis import given
from hypothesis import strategies as st

from chirpmark import Batch, ChirpmarkError, Radio
from chirpmark.datasets.shen import Shen
from chirpmark.extraction.inputs import read_inputs
from chirpmark.io.read_options import ReadOptions

BURSTS = generate_noise(6, 8192)
LABELS = np.array([1, 1, 2, 2, 10, 10])


def read_dataset(path, **settings):
    return Batch.join(list(Shen(path=str(path), **settings).read(path)))


@pytest.mark.parametrize("shape", [(1, 6), (6,), (6, 1)])
def test_i_then_q_with_labels_of_any_shape(tmp_path, shape):
    cfo_hz = np.arange(6.0) * 100
    path = write_shen(tmp_path / "a.h5", BURSTS, LABELS.reshape(shape), CFO=cfo_hz.reshape(shape))
    batch = read_dataset(path)
    assert np.array_equal(batch.data, BURSTS)
    assert batch.columns["label"].tolist() == ["1", "1", "2", "2", "10", "10"]
    assert batch.columns["removed_hz"].tolist() == cfo_hz.tolist()
    (chunk,) = read_inputs([str(path)], ReadOptions(), Radio())
    assert np.array_equal(chunk.batch.data, BURSTS)
    sources = [f"a.h5#{row}" for row in range(6)]
    assert chunk.batch.columns["source"].tolist() == batch.columns["source"].tolist() == sources


def test_labels_that_are_interleaved(tmp_path):
    batch = read_dataset(write_shen(tmp_path / "a.h5", BURSTS, [2, 1] * 3))
    assert np.array_equal(batch.data, BURSTS[[1, 3, 5, 0, 2, 4]])


def test_another_row_length_needs_its_radio(tmp_path):
    path = write_shen(tmp_path / "a.h5", generate_noise(6, 2048), LABELS)
    with pytest.raises(ChirpmarkError, match=r"2,048 samples.*dataset\.radio"):
        read_dataset(path)
    assert read_dataset(path, radio={"sample_rate_hz": 250e3}).data.shape == (6, 2048)
    chunks = list(read_inputs([str(path)], ReadOptions(), Radio()))
    assert [(chunk.metadata[0].burst, chunk.batch) for chunk in chunks] == [
        (i, None) for i in range(6)
    ]


def test_augmented_copies_share_a_group_or_are_refused(tmp_path):
    path = tmp_path / "dataset_training_aug.h5"
    write_shen(path, BURSTS, [1, 1, 1, 1, 2, 2], CFO=[5.0, 6.0, 5.0, 6.0, 5.0, 5.0])
    assert read_dataset(path).columns["group"].tolist() == [0, 1, 0, 1, 4, 4]
    with pytest.raises(ChirpmarkError, match="no_aug"):
        read_dataset(write_shen(path, BURSTS, LABELS))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data", None),
        ("label", None),
        ("data", np.zeros((6, 16383))),
        ("data", np.zeros(6)),
        ("label", np.ones(5)),
        ("label", np.full(6, np.nan)),
        ("label", np.full(6, 1.5)),
        ("label", np.array([b"a"] * 6)),
        ("CFO", np.ones((2, 3))),
        ("data", h5py.SoftLink("/label")),
    ],
)
def test_a_malformed_file_names_the_array(tmp_path, name, value):
    with h5py.File(path := write_shen(tmp_path / "a.h5", BURSTS, LABELS), "r+") as file:
        file.pop(name, None)
        if value is not None:
            file[name] = value
    with pytest.raises(ChirpmarkError, match=f"'{name}'"):
        read_dataset(path)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_header_that_declares_a_terabyte(tmp_path, compression):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (9_000_000, 16384), "f8", compression=compression)
    with pytest.raises(ChirpmarkError, match="data"):
        read_dataset(tmp_path / "a.h5")


@given(share=st.floats(0, 0.999))
def test_a_truncated_download(tmp_path_factory, share):
    path = write_shen(tmp_path_factory.getbasetemp() / "cut.h5", BURSTS, LABELS)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ChirpmarkError, match=r"cut\.h5"):
        read_dataset(path)
