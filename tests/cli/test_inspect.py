import re

import numpy as np
import pytest
from helpers.files import (
    RADIO_FLAGS,
    create_burst_table,
    create_packet_specs,
    generate_preambles,
    invoke_cli,
    parse_json_lines,
    write_recording,
    write_shen,
)
from matplotlib.image import imread

from chirpmark import ChirpmarkError
from chirpmark.extraction.waterfall import BIN_COUNT, Waterfall
from chirpmark.io.burst_writer import append_bursts


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspect_devices(*arguments):
    lines = parse_json_lines(invoke_cli("inspect", *arguments, "--json"))
    return [(d["label"], d["bursts"], d["usable"]) for d in lines], [d["cfo_hz"] for d in lines]


def test_recording_figure_overwrites_no_file(tmp_path):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(-3000, 200e3))
    (tmp_path / "a-inspect.png").write_text("mine")
    result = invoke_cli("inspect", file, "--json", *RADIO_FLAGS)
    assert [round(packet["start_sample"]) for packet in parse_json_lines(result)] == [5000, 45_000]
    assert "cu8 samples at 1 MS/s" in result.stderr
    assert imread(tmp_path / "a-inspect-2.png").std() > 0.1
    with pytest.raises(ChirpmarkError, match="--force"):
        invoke_cli("inspect", file, "-o", "a-inspect.png", *RADIO_FLAGS)
    assert (tmp_path / "a-inspect.png").read_text() == "mine"


@pytest.mark.parametrize(("n_samples", "cause"), [(0, "no samples"), (50_000, "noise")])
def test_recording_without_packets_is_plotted(tmp_path, n_samples, cause):
    file = write_recording(tmp_path / "a.cs16", [], n_samples=n_samples)
    (tmp_path / "old.png").write_text("old")
    result = invoke_cli("inspect", file, "-o", "old.png", "--force", *RADIO_FLAGS)
    assert (result.exit_code, cause in result.stdout) == (1, True)
    assert imread(tmp_path / "old.png").ndim == 3


def test_labels_are_not_interpreted_as_markup(tmp_path):
    labels = ["a_$b$", "$\\nosuch{$", "[red]\x1b[2J"]
    for seed, label in enumerate([*labels, labels[0]]):
        append_bursts(
            tmp_path / "a.h5", create_burst_table(label, 2, seed=seed, cfo_hz=3000.0 * seed)
        )
    result = invoke_cli("inspect", "a.h5", "-o", "a.svg")
    assert "[red]\\x1b[2J" in result.stdout
    assert re.search(r"'a_\$b\$'.* 2 .*clusters", result.stdout)
    assert "Oblique" not in (tmp_path / "a.svg").read_text()  # The mathtext font.


def test_cfo_of_hopping_devices_is_measured_from_the_channel(tmp_path):
    for seed, cfo_hz in enumerate([-7000, 2000]):
        offsets_hz = cfo_hz + np.array([-300e3, 100e3, 500e3])
        append_bursts(
            tmp_path / "a.h5", create_burst_table(str(seed), 3, seed=seed, cfo_hz=offsets_hz)
        )
    assert inspect_devices("a.h5")[1] == [-7000, 2000]


def test_shen_file(tmp_path):
    bursts = generate_preambles(100, 100, -2000, -2000)
    bursts[3] = 0
    counts, cfo_hz = inspect_devices(write_shen(tmp_path / "a.h5", bursts, [2, 2, 10, 10]))
    assert counts == [("2", 2, 2), ("10", 2, 1)]
    np.testing.assert_allclose(cfo_hz, [100, -2000], atol=2)


def test_directory_of_recordings_and_bursts(tmp_path):
    write_recording(tmp_path / "set" / "a" / "1.cu8", create_packet_specs(-3000, -3000))
    (tmp_path / "set" / "b").mkdir()
    np.save(tmp_path / "set" / "b" / "1.npy", generate_preambles(500, 500))
    generate_preambles(500).tofile(tmp_path / "set" / "b" / "2.cfile")
    counts, cfo_hz = inspect_devices("set", *RADIO_FLAGS)
    assert counts == [("a", 2, 2), ("b", 3, 3)]
    np.testing.assert_allclose(cfo_hz, [-3000, 500], atol=10)


def test_bursts_of_unexpected_length_are_counted(tmp_path):
    np.save(tmp_path / "a.npy", generate_preambles(0, 0, 0)[:, :4096])
    result = invoke_cli("inspect", "a.npy")
    assert re.search("3: .*4,096", result.stdout)
    assert inspect_devices("a.npy", "--symbols", 4)[0] == [("a", 3, 3)]


def test_heltec_settings_are_inferred(real_data):
    counts, cfo_hz = inspect_devices(real_data / "heltec" / "room")
    assert [count for _, count, _ in counts] == [200, 200, 200, 101, 200, 200]
    np.testing.assert_allclose(cfo_hz, [-2118, -2540, -2079, -2490, -2324, -2264], atol=60)


def test_waterfall_preserves_short_tone_in_long_recording():
    waterfall, silence = Waterfall(), np.zeros(999_999, np.complex64)
    tone = 0.5 * np.exp(2j * np.pi * np.arange(9000) / 4).astype(np.complex64)
    for chunk in [silence] * 3 + [tone] + [silence] * 6:
        waterfall.add_chunk(chunk)
    power_db = waterfall.power_db
    row, column = np.unravel_index(power_db.argmax(), power_db.shape)
    assert row * waterfall.row_samples == pytest.approx(3e6, abs=9000)
    assert column == BIN_COUNT * 3 // 4
    assert power_db.max() == pytest.approx(-6.02, abs=0.1)


def test_device_without_packets_is_listed(tmp_path):
    write_recording(tmp_path / "set" / "a" / "1.cu8", [], n_samples=50_000)
    result = invoke_cli("inspect", "set", "--json", *RADIO_FLAGS)
    assert [(device["label"], device["bursts"]) for device in parse_json_lines(result)] == [
        ("a", 0)
    ]
    assert (result.exit_code, "noise" in result.stderr) == (1, True)
