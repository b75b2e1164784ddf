import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from filelock import FileLock
from helpers.files import create_burst_table, generate_noise
from helpers.packets import PacketSpec, synthesize_waveform
from hypothesis import given
from hypothesis import strategies as st

from chirpmark import ChirpmarkError
from chirpmark.io import burst_writer, journal
from chirpmark.io.burst_file import get_row_radio, open_burst_file
from chirpmark.io.burst_writer import append_bursts
from chirpmark.io.shen_file import open_shen_file

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "bursts-v1.h5"


def read_burst_file(path):
    with open_burst_file(path) as bursts:
        rows = [
            bursts.read_samples([i], get_row_radio(bursts.table[i]).burst_samples)[0]
            for i in range(len(bursts))
        ]
        return bursts.recordings, bursts.table, rows


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FORMAT_1, tmp_path / "a.h5"))


def test_format_1_opens_whole():
    """The fixture contains two up-chirps of four simulated packets, as `extract` stored them."""
    recordings, table, rows = read_burst_file(FORMAT_1)
    assert [(o.name, o.label, o.sample_rate_hz, o.center_hz) for o in recordings] == [
        ("door.cs16", "door", 1e6, 868.1e6),
        ("café.cs16", "café", 1e6, 868.1e6),
    ]
    assert table["recording"].tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(table["start_sample"], [5000, 45_000] * 2, atol=1)
    np.testing.assert_allclose(table["cfo_hz"], [-3000, -3000, 7000, 7000], atol=20)
    np.testing.assert_allclose(table["snr_db"], 20, atol=1.5)
    ideal = synthesize_waveform(PacketSpec(0), np.arange(2048), 1e6)
    for row in rows:
        assert abs(np.vdot(ideal, row)) > 0.9 * np.linalg.norm(ideal) * np.linalg.norm(row)


def test_append_preserves_existing_bursts(path):
    _, table, rows = read_burst_file(path)
    label = "a far new_table name, with = and 温度"
    assert append_bursts(path, create_burst_table(label, 3, sf=8)).tolist() == [label] * 3
    assert not len(append_bursts(path, create_burst_table(label, 3, sf=8)))
    recordings, new_table, new_rows = read_burst_file(path)
    assert [recording.label for recording in recordings] == ["door", "café", label]
    assert new_table[:4].tobytes() == table.tobytes()
    assert np.array_equal(new_rows[:4], rows)
    assert np.array_equal(new_rows[4:], generate_noise(3, 16384))


def test_open_reader_is_isolated_from_append(path):
    _, _, rows = read_burst_file(path)
    with open_burst_file(path) as bursts:
        append_bursts(path, create_burst_table("new", 3))
        assert np.array_equal(bursts.read_samples(np.arange(len(bursts)), 2048), rows)


def test_newer_format_is_rejected_and_unchanged(path):
    with h5py.File(path, "r+") as file:
        file.attrs["chirpmark_burst_format"] = 2
    before = path.read_bytes()
    for operation in (
        read_burst_file,
        lambda path: append_bursts(path, create_burst_table("new", 1)),
    ):
        with pytest.raises(ChirpmarkError, match="format 2"):
            operation(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["samples", "bursts", "recordings"])
@pytest.mark.parametrize("replacement", ["nothing", "group", "link", "numbers", "unallocated"])
def test_missing_or_replaced_dataset_is_rejected(path, name, replacement):
    with h5py.File(path, "r+") as file:
        dtype = file.pop(name).dtype
        if replacement == "group":
            file.create_group(name)
        elif replacement == "link":
            file[name] = h5py.ExternalLink(str(FORMAT_1), name)
        elif replacement == "numbers":
            file[name] = np.zeros(4)
        elif replacement == "unallocated":
            file.create_dataset(name, (1 << 40,), dtype, chunks=(64,))
    with pytest.raises(ChirpmarkError, match=rf"a\.h5.*{name}|{name}.*a\.h5"):
        read_burst_file(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [("recording", 2), ("first_sample", -1), ("sf", 60), ("n_symbols", 64), ("cfo_hz", np.nan)],
)
def test_out_of_range_field_is_rejected(path, field, value):
    with h5py.File(path, "r+") as file:
        table = file["bursts"][()]
        table[field][-1] = value
        file["bursts"][...] = table
    with pytest.raises(ChirpmarkError, match=field):
        read_burst_file(path)


@given(seed=st.integers(0, 1 << 30))
def test_corruption_is_never_returned_as_data(tmp_path_factory, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "corrupt.h5"
    recordings, table, rows = read_burst_file(FORMAT_1)
    for byte_range in (2000, 2000, 8000, FORMAT_1.stat().st_size):
        raw = np.fromfile(FORMAT_1, np.uint8)
        raw[rng.integers(byte_range)] ^= np.uint8(1 << rng.integers(8))
        raw[: rng.choice([len(raw)] * 3 + [rng.integers(len(raw))])].tofile(path)
        try:
            actual = read_burst_file(path)
        except ChirpmarkError as error:
            assert "corrupt.h5" in str(error)
        else:
            assert (actual[0], actual[1].tobytes()) == (recordings, table.tobytes())
            assert np.array_equal(actual[2], rows)


@pytest.fixture
def crash_states(path, tmp_path_factory, monkeypatch):
    """Copies of the file and its journal before, and in the middle of, each write of an append."""
    states, write_at = [], journal._write_at

    def copy_and_write(file, offset, data):
        for start, part in (0, data[: len(data) // 2]), (len(data) // 2, data[len(data) // 2 :]):
            directory = tmp_path_factory.mktemp("crash")
            states.append(shutil.copytree(path.parent, directory, dirs_exist_ok=True) / path.name)
            write_at(file, offset + start, part)

    with monkeypatch.context() as patch:
        patch.setattr(journal, "_write_at", copy_and_write)
        append_bursts(path, create_burst_table("new", 2))
    return states


def test_crash_at_any_write_leaves_old_or_new_contents(path, crash_states):
    expected, burst_counts = read_burst_file(path)[2], set()
    for state in crash_states:
        # While another process has the lock, the journal is read through and not applied.
        with FileLock(state.with_name(".a.h5.lock")):
            actual = read_burst_file(state)[2]
        burst_counts.add(len(actual))
        assert all(map(np.array_equal, actual, expected, strict=False))

        read_burst_file(state)
        assert not journal.get_journal_path(state).exists()
        with h5py.File(state) as file:
            assert np.array_equal(file["samples"][()], np.concatenate(actual))
    assert burst_counts == {4, 6}
    for state in crash_states[1], crash_states[len(crash_states) // 3]:
        append_bursts(state, create_burst_table("new", 2))
        assert state.stat().st_size == path.stat().st_size


def test_journal_is_not_applied_to_a_replaced_file(crash_states, tmp_path_factory):
    other = tmp_path_factory.mktemp("other") / "other.h5"
    append_bursts(other, create_burst_table("other", 9))
    state = crash_states[-1]
    assert journal.get_journal_path(state).exists()
    shutil.copy(other, state)
    assert len(read_burst_file(state)[1]) == 9
    assert state.read_bytes() == other.read_bytes()


def test_append_writes_little_more_than_its_own_size(path, monkeypatch):
    append_bursts(path, create_burst_table("large", 200))
    sizes, write_at, inode = [], journal._write_at, path.stat().st_ino
    monkeypatch.setattr(journal, "_write_at", lambda *a: sizes.append(len(a[2])) or write_at(*a))
    append_bursts(path, create_burst_table("new", 2, seed=1))
    assert 2 * 65_536 < sum(sizes) < 4 * 65_536
    assert path.stat().st_ino == inode


@pytest.mark.parametrize("always_verify_bytes", [0, 1 << 30])
def test_append_to_corrupt_samples_changes_nothing(path, monkeypatch, always_verify_bytes):
    monkeypatch.setattr(burst_writer, "_ALWAYS_VERIFY_BYTES", always_verify_bytes)
    append_bursts(path, create_burst_table("b", 3))
    raw = bytearray(path.read_bytes())
    raw[raw.index(generate_noise(3, 8192)[1, :4].tobytes())] ^= 1
    path.write_bytes(raw)
    with pytest.raises(ChirpmarkError, match=r"a\.h5"):
        append_bursts(path, create_burst_table("c", 1, seed=1))
    assert path.read_bytes() == raw


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_file_that_is_open_in_h5py(path, mode):
    with h5py.File(path, mode) as file:
        assert len(read_burst_file(path)[1]) == 4
        assert len(file["bursts"]) == 4


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_unflushed_shen_file_that_is_open_in_h5py(tmp_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file["data"], file["label"] = np.ones((2, 8)), [1, 2]
        assert open_shen_file(tmp_path / "a.h5").labels.tolist() == [1, 2]
