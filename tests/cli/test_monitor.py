import json
import re
import shlex
import shutil
import time

import numpy as np
import pytest
from helpers.training import ROOT, start_cli
from typer.testing import CliRunner

from chirpmark import ChirpmarkError, load_model
from chirpmark.cli.main import app
from chirpmark.monitor.state import StateFile

pytestmark = pytest.mark.slow

SETTINGS = ("--sf", "7", "--bandwidth", "125k")


def invoke_json(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The directory and the output of the commands in docs/monitor.md."""
    directory, outputs = tmp_path_factory.mktemp("monitor"), {}
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs/monitor.md").read_text(), re.DOTALL)[1]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        for _, *arguments in map(shlex.split, commands.splitlines()):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            outputs[arguments[0]] = result.stdout
    return directory, outputs


def read_ground_truth(directory):
    annotations = json.loads((directory / "network.sigmf-meta").read_text())["annotations"]
    return {entry["core:comment"]: entry["core:label"] for entry in annotations}


def test_the_tutorial_alerts_on_the_impostors_address_only(tutorial):
    directory, outputs = tutorial
    labels = read_ground_truth(directory)
    (victim,) = {label.split()[0] for label in labels.values() if "impostor" in label}
    lines = outputs["monitor"].splitlines()
    assert len(lines) == len(labels)
    assert {victim in line for line in lines if "ALERT" in line} == {True}
    rows = invoke_json("devices", directory / "network.db")
    assert len(rows) == 4 and [row["address"] for row in rows if row["alerts"]] == [victim]
    page = (directory / "report/index.html").read_text()
    assert page.count("<img") == 4 and page.count('class="alert"') == 1


def test_statuses_follow_the_ground_truth_and_no_payload_is_stored(tutorial, tmp_path):
    recording, state = tutorial[0] / "network.sigmf-meta", tmp_path / "state.db"
    labels = read_ground_truth(tutorial[0])
    records = invoke_json("monitor", recording, "--state", state, *SETTINGS)
    statuses = {True: [], False: []}
    for record in records:
        statuses["impostor" in labels[record["payload_hex"]]].append(record["status"])
    assert set(statuses[True]) == {"mismatch"}
    assert statuses[False].count("learning") == 40
    assert statuses[False].count("match") >= 0.9 * (len(statuses[False]) - 40)
    content = state.read_bytes()
    assert not any(bytes.fromhex(text) in content or text.encode() in content for text in labels)


def test_a_removed_address_is_learned_again_and_the_others_continue(tutorial, tmp_path):
    state = shutil.copy(tutorial[0] / "network.db", tmp_path)
    removed = invoke_json("devices", state)[-1]["address"]
    assert len(invoke_json("devices", state, "--remove", removed)) == 3
    records = invoke_json(
        "monitor", tutorial[0] / "network.sigmf-meta", "--state", state, *SETTINGS
    )
    assert {record["address"] for record in records if record["status"] == "learning"} == {removed}


def test_a_killed_monitor_has_stored_every_printed_packet(tutorial, tmp_path):
    arguments = "monitor", tutorial[0] / "network.sigmf-meta", "--state", "state.db", "--json"
    with start_cli(tmp_path, *arguments) as process:
        addresses = [json.loads(process.stdout.readline())["address"] for _ in range(20)]
        time.sleep(np.random.default_rng(0).uniform(0, 0.02))
        process.kill()
    with StateFile(tmp_path / "state.db") as store:
        assert all(len(store.read_history(name)) >= addresses.count(name) for name in addresses)


def test_names_stay_text_in_the_report(tutorial, tmp_path):
    state = shutil.copy(tutorial[0] / "network.db", tmp_path)
    name = "=1+<script>$x^$"
    invoke_json("devices", state, "--rename", invoke_json("devices", state)[0]["address"], name)
    app(["report", state, "-o", str(tmp_path / "report")], standalone_mode=False)
    assert "<script>" not in (tmp_path / "report/index.html").read_text()
    assert "'=1+" in (tmp_path / "report/addresses.csv").read_text()


def test_stored_bursts_of_another_board_mismatch(real_data, tmp_path):
    options = "--state", tmp_path / "state.db", "--address", "door"
    options += "--sample-rate", "250k", "--sf", "7", "--bandwidth", "250k"
    boards = [sorted((real_data / "heltec/wired_late" / f"esp32{x}").iterdir()) for x in "BC"]
    records = invoke_json("monitor", *boards[0][:50], *boards[1][:10], *options)
    statuses = [record["status"] for record in records]
    assert statuses[:50].count("match") >= 36 and set(statuses[50:]) == {"mismatch"}
    assert not any(record["alert"] for record in records[:50])
    assert records[-1]["alert"] and {record["address"] for record in records} == {"door"}


def test_a_bundle_is_edited_into_a_copy(release_v1):
    model, copy = release_v1 / "bundles/default", release_v1 / "copy"
    with pytest.raises(ChirpmarkError, match="-o NEW"):
        invoke_json("devices", model, "--remove", "sim02")
    rows = invoke_json(
        "devices", model, "--remove", "sim02", "--rename", "sim03", "gate", "-o", copy
    )
    assert rows == [{"device": "sim01"}, {"device": "gate"}]
    devices = [row["device"] for row in load_model(copy).identify(release_v1 / "bursts.npy")]
    assert devices[:2] == ["sim01"] * 2 and devices[4:6] == ["gate"] * 2 and "sim02" not in devices
    assert len(invoke_json("devices", model)) == 3
