import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from helpers.files import (
    create_packet_specs,
    generate_noise,
    generate_preambles,
    invoke_cli,
    write_recording,
)
from helpers.packets import encode_samples

from chirpmark import Batch, ChirpmarkError, Radio
from chirpmark.datasets.bursts import BurstFile
from chirpmark.datasets.folder import DirectoryDataset
from chirpmark.extraction.inputs import HELTEC, read_inputs
from chirpmark.io.read_options import ExtractionSettings, ReadOptions
from chirpmark.stages.align import Align

RADIO_SETTINGS = {"sf": 7, "bandwidth_hz": 125e3, "sample_rate_hz": 1e6}


def read_dataset(path, **settings):
    return Batch.join(list(DirectoryDataset(path=str(path), **settings).read(path)))


def assert_inputs_agree(path, batch, options):
    actual = Batch.join([chunk.batch for chunk in read_inputs([str(path)], options, batch.radio)])
    assert np.array_equal(actual.data, batch.data)
    for name in ("source", "removed_hz"):
        assert actual.columns[name].tolist() == batch.columns[name].tolist()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(data))


def test_bursts_in_natural_order_without_other_files(tmp_path):
    root, bursts = tmp_path / "my set, day=1", generate_noise(6, 8192)
    decomposed = unicodedata.normalize("NFD", "Café 10")
    names = ["café 9/b2.cfile", "café 9/B10.CFILE", f"{decomposed}/day 1/x.cf32"]
    for name, burst in zip(names, bursts, strict=False):
        write_file(root / name, burst.data)
    np.save(root / decomposed / "one.npy", bursts[3])
    np.save(root / decomposed / "two.npy", np.asfortranarray(bursts[4:], np.complex128))
    for name in (".DS_Store", "._b2.cfile", "Thumbs.db", "notes.txt", "README", "../README.md"):
        write_file(root / "café 9" / name, b"clutter")
    write_file(root / "__MACOSX" / "b2.cfile", b"clutter")

    batch = read_dataset(root)
    assert batch.radio == Radio()
    assert np.array_equal(batch.data, bursts)
    assert batch.columns["label"].tolist() == ["café 9"] * 2 + ["Café 10"] * 4
    assert batch.columns["source"].tolist() == [
        *names[:2],
        *(f"Café 10/{name}" for name in ("day 1/x.cf32", "one.npy", "two.npy#0", "two.npy#1")),
    ]
    assert len(DirectoryDataset().files(root)) == 5
    assert_inputs_agree(root, batch, ReadOptions())


def test_a_burst_of_another_length_is_named(tmp_path):
    write_file(tmp_path / "a" / "1.cfile", generate_noise(8192).data)
    write_file(tmp_path / "a" / "2.cfile", generate_noise(5000).data)
    with pytest.raises(ChirpmarkError, match=r"2\.cfile.*5,000.*8,192"):
        read_dataset(tmp_path)
    valid, invalid = read_inputs([str(tmp_path)], ReadOptions(), Radio())
    assert (len(valid.batch), invalid.batch) == (1, None)
    assert "5,000" in invalid.reason


def test_bursts_that_are_not_finite_or_all_zeros_are_rejected_by_name(tmp_path):
    bursts = generate_preambles(0, 0, 0, 0)
    bursts[1, 7], bursts[2, 9], bursts[3] = np.nan, np.inf, 0
    for i, burst in enumerate(bursts):
        write_file(tmp_path / "a" / f"{i}.cfile", burst.data)
    columns = Align().transform(read_dataset(tmp_path)).columns
    assert columns["source"][columns["reason"] != ""].tolist() == [
        f"a/{i}.cfile" for i in (1, 2, 3)
    ]


@pytest.mark.parametrize("name", ["missing", "file.cfile", "flat"])
def test_a_path_without_device_directories_is_rejected(tmp_path, name):
    write_file(tmp_path / "file.cfile", b"")
    write_file(tmp_path / "flat" / "1.cfile", b"")
    with pytest.raises(ChirpmarkError, match=name):
        DirectoryDataset().files(tmp_path / name)


def test_sigmf_samples_are_among_the_files_that_key_the_cache(tmp_path):
    write_file(tmp_path / "a" / "x.sigmf-data", b"")
    write_file(tmp_path / "a" / "x.sigmf-meta", b'{"global": {"core:datatype": "cu8"}}')
    assert {file.name for file in DirectoryDataset().files(tmp_path)} == {
        "x.sigmf-data",
        "x.sigmf-meta",
    }


def test_whole_recordings(tmp_path):
    write_recording(tmp_path / "a" / "1.cu8", create_packet_specs(-3000, -3000))
    write_recording(tmp_path / "a" / "2.cs16", create_packet_specs(-3000), seed=1)
    write_recording(tmp_path / "b" / "1.cu8", create_packet_specs(9000), seed=2)
    batch = read_dataset(tmp_path, radio=RADIO_SETTINGS)
    assert batch.radio == Radio()
    sources = ["a/1.cu8@5000", "a/1.cu8@45000", "a/2.cs16@5000", "b/1.cu8@5000"]
    assert batch.columns["source"].tolist() == sources
    cfo_hz = Align().transform(batch).columns["cfo_hz"]
    np.testing.assert_allclose(cfo_hz, [-3000, -3000, -3000, 9000], atol=10)
    assert_inputs_agree(tmp_path, batch, ReadOptions(**RADIO_SETTINGS))


def test_recordings_with_a_stored_rate_and_another_radio(tmp_path):
    raw = write_recording(
        tmp_path / "x.cf32", create_packet_specs(0, sf=8, bandwidth_hz=250e3), rate_hz=2.4e6
    )
    (tmp_path / "set" / "a").mkdir(parents=True)
    pairs = np.fromfile(raw, np.float32).reshape(-1, 2)
    soundfile.write(tmp_path / "set" / "a" / "x.wav", pairs, 2_400_000)
    assert read_dataset(tmp_path / "set").radio == Radio(8, 250e3, 2e6)


def test_a_label_with_two_cfo_clusters_needs_a_range(tmp_path):
    write_recording(tmp_path / "a" / "1.cu8", create_packet_specs(-3000, 9000, -3000))
    with pytest.raises(ChirpmarkError, match=r"dataset.offsets=") as error:
        read_dataset(tmp_path, radio=RADIO_SETTINGS)
    suggested = yaml.safe_load(str(error.value).split("dataset.offsets=")[1].split("'")[0])
    chosen = read_dataset(tmp_path, radio=RADIO_SETTINGS, offsets=suggested)
    np.testing.assert_allclose(chosen.columns["removed_hz"], [-3000, -3000], atol=20)
    assert len(read_dataset(tmp_path, radio=RADIO_SETTINGS, offsets="all")) == 3


def test_inverted_preambles_are_used_only_when_asked(tmp_path):
    write_recording(tmp_path / "a" / "1.cu8", create_packet_specs(0, inverted=True))
    with pytest.raises(ChirpmarkError, match="inverted"):
        read_dataset(tmp_path, radio=RADIO_SETTINGS)
    assert len(read_dataset(tmp_path, radio=RADIO_SETTINGS, keep=["inverted"])) == 1


def test_one_recording_cannot_be_two_devices(tmp_path):
    for name in ("a/1.cu8", "a/copy.cu8"):
        write_recording(tmp_path / name, create_packet_specs(0))
    assert len(read_dataset(tmp_path, radio=RADIO_SETTINGS)) == 1
    write_recording(tmp_path / "b" / "1.cu8", create_packet_specs(0))
    with pytest.raises(ChirpmarkError, match=r"b/1\.cu8.*a/1\.cu8"):
        read_dataset(tmp_path, radio=RADIO_SETTINGS)


def test_several_spreading_factors_need_a_choice(tmp_path):
    write_recording(tmp_path / "a" / "1.cu8", create_packet_specs(0))
    write_recording(tmp_path / "a" / "2.cu8", create_packet_specs(0, sf=8))
    with pytest.raises(ChirpmarkError, match=r"1 of SF7.*1 of SF8.*dataset\.radio\.sf"):
        read_dataset(tmp_path, radio=RADIO_SETTINGS | {"sf": None})
    assert read_dataset(tmp_path, radio=RADIO_SETTINGS | {"sf": 8}).radio.sf == 8


def test_the_heltec_set(real_data):
    conf = yaml.safe_load((Path(__file__).parents[2] / "conf/dataset/heltec.yaml").read_text())
    directory = real_data / "heltec" / "wired"
    batch = read_dataset(directory, radio=conf["radio"])
    assert batch.radio == HELTEC
    counts = np.unique(batch.columns["label"], return_counts=True)[1]
    assert counts.tolist() == [281, 400, 400, 400, 400, 400]
    last = np.fromfile(max((directory / "esp32F").iterdir()), np.complex64)
    assert np.array_equal(batch.data[-1], last)
    assert_inputs_agree(directory, batch, ReadOptions())


def test_extraction_settings_of_recordings_and_of_their_burst_file(tmp_path):
    specs = create_packet_specs(-197e3, inverted=True)
    write_recording(tmp_path / "set" / "a" / "g001_868.3M_1000k.cu8", specs)
    expected = ExtractionSettings(868.3e6, [868.1e6], ["inverted"])
    dataset = DirectoryDataset(path=str(tmp_path / "set"), channels_hz=[868.1e6], keep=["inverted"])
    assert dataset.get_extraction_settings() == expected
    invoke_cli(
        "extract", dataset.path, "-o", tmp_path / "a.h5", "--channels=868.1M", "--keep=inverted"
    )
    assert BurstFile(path=str(tmp_path / "a.h5")).get_extraction_settings() == expected


def test_bursts_with_the_wrong_signedness_are_rejected(tmp_path):
    (tmp_path / "a").mkdir()
    encode_samples(generate_preambles(0)[0] / 4, "cs8").tofile(tmp_path / "a" / "1.cu8")
    with pytest.raises(ChirpmarkError, match=r"dataset\.format=cs8"):
        list(DirectoryDataset().read(tmp_path))


def test_burst_with_its_own_metadata_is_not_read_like_its_neighbors(tmp_path):
    (tmp_path / "a").mkdir()
    bursts = generate_noise(3, 8192)
    for index, burst in enumerate(bursts):
        burst.astype(">c8" if index == 1 else "<c8").tofile(tmp_path / "a" / f"{index}.dat")
    (tmp_path / "a" / "1.sigmf-meta").write_text('{"global": {"core:datatype": "cf32_be"}}')
    for name in "0", "2":
        (tmp_path / "a" / f"{name}.sigmf-meta").write_text('{"global": {"core:datatype": "cf32"}}')
    paths = sorted(map(str, tmp_path.glob("a/*.dat")))
    chunks = read_inputs(paths, ReadOptions(), Radio())
    assert np.array_equal(np.concatenate([chunk.batch.data for chunk in chunks]), bursts)
