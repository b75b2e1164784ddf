import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from helpers.training import ROOT

from chirpmark import ChirpmarkError, Radio, SimulatedNetwork, Verifier, simulate_isolated_packets
from chirpmark.monitor import state
from chirpmark.monitor.state import StateFile

WRITER = """
import sys, numpy as np
from chirpmark.monitor.state import StateFile
with StateFile(sys.argv[1]) as store:
    for index in range(int(store.read_last_time_s() or 0) + 1, 10**6):
        store.save_profile("a", {"values": np.full(2000, index)})
        store.add_history("a", index, "match", False, 1.0, 0.0, 30.0)
        store.commit()
        print(index, flush=True)
"""


def add_address(store, address, alerts=(False,)):
    store.save_profile(address, {"is_learned": True, "last_time_s": 60.0, "cfo_hz": -12.5})
    for index, alert in enumerate(alerts):
        store.add_history(address, index, "match", alert, 1.0, -12.5, None)
    store.commit()


@pytest.mark.parametrize("name", ["state.db", "a b?mode=ro%20.db"])
def test_only_committed_changes_are_stored(tmp_path, name):
    with StateFile(tmp_path / name) as store:
        add_address(store, "x'; DROP TABLE profiles; --", (False, True))
        store.save_shared({"drift": np.arange(3.0)})
    with StateFile(tmp_path / name) as store:
        (summary,) = store.summarize_addresses()
        assert summary == ("x'; DROP TABLE profiles; --", True, 2, 1, 60.0, -12.5)
        assert store.load_shared() == {}


def test_history_keeps_the_latest_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "MAX_HISTORY_ROWS", 5)
    with StateFile(tmp_path / "state.db") as store:
        add_address(store, "a", [False] * 12)
        assert [row.time_s for row in store.read_history("a")] == [7, 8, 9, 10, 11]


def test_an_editor_runs_beside_the_writer_but_a_second_writer_does_not(tmp_path):
    with StateFile(tmp_path / "state.db") as store:
        add_address(store, "a")
        add_address(store, "b")
        with pytest.raises(ChirpmarkError, match="in use"):
            StateFile(tmp_path / "state.db")
        with StateFile(tmp_path / "state.db", is_writer=False) as editor:
            with pytest.raises(ChirpmarkError, match="'b'"):
                editor.rename_address("a", "b")
            editor.remove_address("b")
            editor.rename_address("a", "c")
            editor.commit()
        assert store.was_edited() and not store.was_edited()
        assert list(store.load_profiles()) == ["c"]
        assert [len(store.read_history(name)) for name in "abc"] == [0, 0, 1]


@pytest.mark.parametrize("kind", ["text", "other database", "later version"])
def test_other_files_are_rejected_and_unchanged(tmp_path, kind):
    path = tmp_path / "state.db"
    if kind == "text":
        path.write_text("Not a database. " * 20)
    else:
        if kind == "later version":
            StateFile(path).close()
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.executescript("CREATE TABLE runs (id); PRAGMA user_version = 2")
    content = path.read_bytes()
    with pytest.raises(ChirpmarkError, match=r"state\.db"):
        StateFile(path)
    assert path.read_bytes() == content


@pytest.mark.slow
def test_a_killed_writer_leaves_a_whole_transaction_and_resumes(tmp_path):
    path, previous = tmp_path / "state.db", 0
    for delay_s in np.random.default_rng(0).uniform(0, 0.2, 5):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE
        ) as writer:
            assert int(writer.stdout.readline()) == previous + 1
            time.sleep(delay_s)
            writer.kill()
            last_printed = int((writer.stdout.read().split() or [previous + 1])[-1])
        with StateFile(path) as store:
            previous = len(store.read_history("a"))
            assert previous >= last_printed
            assert (store.load_profiles()["a"]["values"] == previous).all()


@pytest.mark.slow
def test_format_1_opens_and_its_profiles_still_verify(tmp_path):
    path = shutil.copy(ROOT / "tests/fixtures/monitor-v1.db", tmp_path)
    network = SimulatedNetwork(sensor_count=2, duration_s=4, interval_s=2, traffic_seed=1)
    with Verifier(path) as verifier:
        assert [summary.is_learned for summary in verifier.store.summarize_addresses()] == [
            True
        ] * 2
        assert len(verifier.store.read_history("260B0001")) == 15
        assert len(verifier.store.read_messages(0, 10)) == 1
        for packet, samples in simulate_isolated_packets(network, 1e6, padding_symbols=1):
            arguments = samples, Radio(symbols="auto"), "260B0001", 1.7e9 + 30 + packet.time_s
            status = verifier.verify(*arguments, center_hz=packet.channel_hz).status
            assert status == ("match" if packet.address == "260B0001" else "mismatch")
