import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from helpers.files import (
    RADIO_FLAGS,
    RATE_HZ,
    create_packet_specs,
    invoke_cli,
    parse_json_lines,
    read_index,
    write_recording,
)
from helpers.packets import PacketSpec, encode_samples, synthesize_recording

from chirpmark import ChirpmarkError
from chirpmark.io.samples import require_format


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "new directory, a=é" / "output [1].h5"


def read_labels(path):
    return read_index(path).get_recording_field("label").tolist()


def test_real_capture(real_data, output):
    file = real_data / "capture" / "two_packets_2400k.cu8"
    packets = parse_json_lines(
        invoke_cli("extract", file, "-o", output, "--sample-rate", "2.4M", "--json")
    )
    assert [(p["file"], p["sf"], p["bandwidth_hz"]) for p in packets] == [
        (str(file), 11, 500e3)
    ] * 2
    np.testing.assert_allclose([p["start_sample"] for p in packets], [91_811, 2_086_365], atol=5)
    np.testing.assert_allclose([p["cfo_hz"] for p in packets], [-18_113, -17_991], atol=100)
    assert read_labels(output) == ["two_packets_2400k"] * 2


def test_append_skips_duplicate_recordings(tmp_path, output):
    a = write_recording(tmp_path / "a, b=é.cu8", create_packet_specs(-3000, -3000))
    b = write_recording(tmp_path / "b.cs8", create_packet_specs(9000))
    assert (
        invoke_cli("extract", a, "-o", output, "--label", "<b>=1</b>", *RADIO_FLAGS).exit_code == 0
    )
    assert invoke_cli("extract", b, "-o", output, "--label", "b", *RADIO_FLAGS).exit_code == 0
    before, copy = output.read_bytes(), shutil.copy(b, tmp_path / "renamed.cs8")
    result = invoke_cli("extract", copy, "-o", output, "--label", "b", *RADIO_FLAGS)
    assert result.exit_code == 0
    with pytest.raises(ChirpmarkError, match=r"label='c'.*label='b'"):
        invoke_cli("extract", copy, "-o", output, "--label", "c", *RADIO_FLAGS)
    assert output.read_bytes() == before
    assert read_labels(output) == ["<b>=1</b>"] * 2 + ["b"]
    assert str(tmp_path).encode() not in before


def test_subdirectories_provide_labels_and_output_is_skipped(tmp_path):
    output = tmp_path / "set" / "output.h5"
    write_recording(tmp_path / "set" / "door" / "monday" / "1.cu8", create_packet_specs(0))
    write_recording(tmp_path / "set" / "gate" / "1.cu8", create_packet_specs(4000))
    for _ in range(2):
        assert invoke_cli("extract", "set", "-o", output, *RADIO_FLAGS).exit_code == 0
    assert read_labels(output) == ["door", "gate"]


@pytest.mark.parametrize("target", ["a.cu8", "thesis.h5"])
def test_foreign_output_file_is_unchanged(tmp_path, target):
    write_recording(tmp_path / "a.cu8", create_packet_specs(0))
    (tmp_path / "thesis.h5").write_text("years of work")
    before = (tmp_path / target).read_bytes()
    with pytest.raises(ChirpmarkError, match=target):
        invoke_cli("extract", "a.cu8", "-o", target, *RADIO_FLAGS)
    assert (tmp_path / target).read_bytes() == before


def test_cfo_is_relative_to_nearest_channel(tmp_path, output):
    file = write_recording(tmp_path / "g001_868.3M_250k.cu8", create_packet_specs(-203e3, 197e3))
    result = invoke_cli(
        "extract", file, "-o", output, "--channels", "868.1M,868.5M", "--json", *RADIO_FLAGS
    )
    packets = parse_json_lines(result)
    assert [packet["channel_hz"] for packet in packets] == [868.1e6, 868.5e6]
    np.testing.assert_allclose([packet["cfo_hz"] for packet in packets], -3000, atol=20)
    assert "--sample-rate=1000000" in result.stderr and "250000 Hz" in result.stderr


def test_second_transmitter_requires_offsets(tmp_path, output):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(-3000, 9000, -3000))
    command = ("extract", file, "-o", output, "--label", "mine", *RADIO_FLAGS)
    with pytest.raises(ChirpmarkError, match="--offsets=") as error:
        invoke_cli(*command)
    assert not output.exists()
    invoke_cli(*command, re.search(r"--offsets=[-\d:]+", str(error.value))[0])
    np.testing.assert_allclose(read_index(output).table["cfo_hz"], [-3000, -3000], atol=20)


def test_second_transmitter_in_later_recording_requires_offsets(tmp_path, output):
    for name, offset_hz in (("a.cu8", -3000), ("b.cu8", 9000)):
        write_recording(tmp_path / name, create_packet_specs(offset_hz))
    invoke_cli("extract", "a.cu8", "-o", output, "--label", "mine", *RADIO_FLAGS)
    with pytest.raises(ChirpmarkError, match="--offsets="):
        invoke_cli("extract", "b.cu8", "-o", output, "--label", "mine", *RADIO_FLAGS)
    invoke_cli(
        "extract", "b.cu8", "-o", output, "--label", "mine", "--offsets", "all", *RADIO_FLAGS
    )
    assert read_labels(output) == ["mine"] * 2


def test_inverted_preamble_requires_keep(tmp_path, output):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(2000, inverted=True))
    result = invoke_cli("extract", file, "-o", output, "--label", "a", "--json", *RADIO_FLAGS)
    assert (result.exit_code, output.exists()) == (1, False)
    assert parse_json_lines(result)[0]["flags"] == ["inverted"]
    assert "--keep=inverted" in result.stderr
    invoke_cli("extract", file, "-o", output, "--label", "a", "--keep", "inverted", *RADIO_FLAGS)
    assert read_labels(output) == ["a"]


def test_repeated_extraction_stores_only_new_packets(tmp_path, output):
    specs = [PacketSpec(5000), PacketSpec(45_000, inverted=True), PacketSpec(85_000, n_upchirps=6)]
    command = "extract", write_recording(tmp_path / "a.cu8", specs), "-o", output
    result = invoke_cli(*command, *RADIO_FLAGS)
    assert len(re.findall(r"Rejected 1\b", result.stderr)) == 2
    invoke_cli(*command, "--sample-rate", "1M", "--keep", "inverted")
    assert read_index(output).table["start_sample"].round().tolist() == [5000, 45_000]


def test_one_recording_can_contain_two_devices(tmp_path, output):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(-3000, 9000))
    for label, offsets in ("low", "-4k:-2k"), ("high", "8k:10k"):
        invoke_cli(
            "extract", file, "-o", output, "--label", label, f"--offsets={offsets}", *RADIO_FLAGS
        )
    assert read_labels(output) == ["low", "high"]


@pytest.mark.parametrize("pattern", ["*/*/*.cu8", "*/*", "*"])
def test_directories_cannot_share_a_default_label(tmp_path, output, pattern):
    for seed, device in enumerate(["door", "gate"]):
        write_recording(tmp_path / device / "day1" / "1.cu8", create_packet_specs(0), seed=seed)
    with pytest.raises(ChirpmarkError, match=r"door.*gate.*--label"):
        invoke_cli("extract", *sorted(tmp_path.glob(pattern)), "-o", output, *RADIO_FLAGS)
    assert not output.exists()


@pytest.mark.parametrize(
    ("true_format", "declared_format"),
    [
        ("cs8", "cu8"),
        ("cu8", "cs8"),
        ("cs16", "cu16"),
        ("cs16_be", "cs16"),
        ("cf64", "cf32"),
        ("cf32", "cf64"),
    ],
)
def test_wrong_format_stores_nothing(tmp_path, output, true_format, declared_format):
    samples = synthesize_recording(create_packet_specs(3000, snr_db=30), RATE_HZ)
    (file := tmp_path / f"a.{declared_format}").write_bytes(
        require_format(true_format).encode_samples(samples)
    )
    result = invoke_cli("extract", file, "-o", output, *RADIO_FLAGS)
    assert (result.exit_code, output.exists()) == (1, False)
    assert f"--format={true_format}." in result.stderr


@pytest.mark.parametrize(("true_format", "declared_format"), [("cs8", "cu8"), ("cs16", "cs8")])
def test_wrong_format_of_full_scale_packet_without_gaps(
    tmp_path, output, true_format, declared_format
):
    specs = [PacketSpec(0, offset_hz=3000, snr_db=34)]
    file = tmp_path / f"a.{declared_format}"
    write_recording(file, specs, format=true_format, n_samples=28_000)
    result = invoke_cli("extract", file, "-o", output, "--sample-rate", "1M")
    assert (result.exit_code, output.exists()) == (1, False)
    assert f"--format={true_format}." in result.stderr


def test_quiet_float_recording_with_dc_offset_is_accepted(tmp_path, output):
    samples = synthesize_recording([PacketSpec(40_000, snr_db=30)], RATE_HZ, noise_rms=2.0)
    np.round(samples + 200).tofile(tmp_path / "a.cf32")
    assert invoke_cli("extract", "a.cf32", "-o", output, *RADIO_FLAGS).exit_code == 0


@pytest.mark.parametrize("snr_db", [35, 45, 80])
def test_saturated_recording_is_not_mistaken_for_another_format(tmp_path, output, snr_db):
    specs = [PacketSpec(10, offset_hz=3000, snr_db=snr_db)]
    file = write_recording(tmp_path / "a.cu8", specs, n_samples=28_000)
    assert invoke_cli("extract", file, "-o", output, *RADIO_FLAGS).exit_code == 0


def test_chirps_without_preamble_get_no_false_remedy(tmp_path, output):
    file = write_recording(tmp_path / "a.cs8", [PacketSpec(-30_000, payload=99)], n_samples=60_000)
    result = invoke_cli("extract", file, "-o", output, "--sample-rate", "1M")
    assert "preamble" in result.stderr
    assert "--" not in result.stderr.replace(str(file), "")


@pytest.mark.parametrize(
    ("name", "exact_hz"),
    [("41.7k", 125e3 / 3), ("7.8k", 7812.5), ("812k", 812.5e3), ("1600k", 1625e3)],
)
def test_data_sheet_bandwidth_is_exact(tmp_path, output, name, exact_hz):
    specs = [PacketSpec(5000, sf=10, bandwidth_hz=exact_hz, payload=2)]
    file = write_recording(tmp_path / "a.cs16", specs, rate_hz=(rate_hz := round(2.5 * exact_hz)))
    invoke_cli("extract", file, "-o", output, "--sample-rate", rate_hz, "--bandwidth", name)
    assert read_index(output).table[["sf", "bandwidth_hz"]].tolist() == [(10, exact_hz)]


@pytest.mark.parametrize("flags", [(), ("--center", "868M")])
def test_each_sigmf_capture_has_its_own_center_and_time(tmp_path, output, flags):
    # The last packet is at the channel's offset of the first capture, and so is off the channel.
    specs = create_packet_specs(103e3, -97e3, 103e3)
    write_recording(tmp_path / "a.sigmf-data", specs, format="cs8")
    captures = [
        {"core:sample_start": 0, "core:frequency": 868e6, "core:datetime": "2024-01-31T12:00:00Z"},
        {
            "core:sample_start": 40_000,
            "core:frequency": 868.2e6,
            "core:datetime": "2024-01-31T13:00:00Z",
        },
    ]
    metadata = {"global": {"core:datatype": "ci8"}, "captures": captures}
    (tmp_path / "a.sigmf-meta").write_text(json.dumps(metadata))
    flags = "--channels", "868.1M", "--json", *RADIO_FLAGS, *flags
    packets = parse_json_lines(invoke_cli("extract", "a.sigmf-meta", "-o", output, *flags))
    np.testing.assert_allclose([packet["cfo_hz"] for packet in packets], [3000, 3000], atol=20)
    assert [packet["time"][11:22] for packet in packets] == ["12:00:00.00", "13:00:00.00"]
    assert read_index(output).get_recording_field("center_hz").tolist() == [868e6, 868.2e6]


@pytest.mark.slow
def test_extract_and_inspect_import_no_training_library(tmp_path):
    write_recording(tmp_path / "set" / "a" / "1.cu8", create_packet_specs(0))
    script = (
        "import sys; from chirpmark.cli.main import app\n"
        "for command in ['extract', 'set', '-o', 'a.h5'], ['inspect', 'set']:\n"
        "    app([*command, *sys.argv[1:]], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output(
        [sys.executable, "-c", script, *RADIO_FLAGS], text=True
    ).split()
    assert (tmp_path / "set-inspect.png").exists()
    assert not {"torch", "pytorch_lightning", "mlflow", "hydra"} & set(modules)


def test_short_preamble_is_rejected(tmp_path, output):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(0, n_upchirps=6))
    result = invoke_cli("extract", file, "-o", output, *RADIO_FLAGS)
    assert (result.exit_code, "short" in result.stdout) == (1, True)
    invoke_cli("extract", file, "-o", output, "--symbols", 6, *RADIO_FLAGS)
    assert read_index(output).table["n_symbols"].tolist() == [6]


def test_corrupt_preambles_are_flagged_and_rejected(tmp_path, output):
    specs = [PacketSpec(5000, snr_db=38), PacketSpec(45_000), PacketSpec(85_000)]
    samples = synthesize_recording(specs, RATE_HZ, 85_000 + 7000, noise_rms=0.05)
    encode_samples(np.delete(samples, np.s_[49_200:49_500]), "cu8").tofile(tmp_path / "a.cu8")
    packets = parse_json_lines(invoke_cli("extract", "a.cu8", "-o", output, "--json", *RADIO_FLAGS))
    for packet, flag in zip(packets, ["clipped", "dropped", "cut"], strict=True):
        assert flag in packet["flags"]
    assert [bool(packet["reason"]) for packet in packets] == [False, True, True]
    assert read_index(output).table["flags"].tolist() == [b"clipped"]


@pytest.mark.parametrize(
    ("specs", "true_format", "options", "cause"),
    [
        ([], "cu8", (), "noise"),
        (create_packet_specs(0, sf=8), "cu8", (), "SF8 at 125 kHz"),
        (create_packet_specs(0), "cu8", ("--channels", "300k"), "SF7"),
        (create_packet_specs(0), "cu8", ("--sample-rate", "2.4M"), "--sample-rate=1000000"),
        (create_packet_specs(0), "cu8", ("--format", "cf32"), "--format=cu8"),
        (create_packet_specs(0), "cf32", ("--format", "cu8"), "--format=cf32"),
        (create_packet_specs(0), "cs16", ("--format", "cs8"), "--format=cs16"),
        (create_packet_specs(0), "cs8", ("--format", "cs16"), "--format=cs8"),
        ([], "cu8", ("--format", "cs8"), "--format"),
    ],
)
def test_empty_recording_is_diagnosed(tmp_path, output, specs, true_format, options, cause):
    file = write_recording(tmp_path / f"a.{true_format}", specs, n_samples=150_000)
    result = invoke_cli("extract", file, "-o", output, "--json", *RADIO_FLAGS, *options)
    assert (result.exit_code, result.stdout, output.exists()) == (1, "", False)
    assert cause in result.stderr


@pytest.mark.parametrize(("size", "cause"), [(0, "no samples"), (80_000, "no signal")])
def test_empty_or_constant_recording_is_diagnosed(tmp_path, output, size, cause):
    (tmp_path / "a.cfile").write_bytes(bytes(size))
    result = invoke_cli("extract", "a.cfile", "-o", output, *RADIO_FLAGS)
    assert (result.exit_code, cause in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.cu8",), "missing.cu8"),
        (("audio.wav",), "audio.wav.*--sample-rate"),
        (("a.cu8",), "--sample-rate"),
        (("a.sigmf.gz",), "a.sigmf.gz"),
        (("-",), "standard input.*--format"),
        (("a.cu8", *RADIO_FLAGS, "--format", "wav"), "--format=wav"),
        (("a.cu8", *RADIO_FLAGS, "--sf", "13"), "--sf"),
        (("a.cu8", *RADIO_FLAGS, "--symbols", "0"), "--symbols"),
        (("a.cu8", *RADIO_FLAGS, "--label", " "), "--label"),
        (("a.cu8", *RADIO_FLAGS, "--label-by", "name"), "--label-by"),
        (("a.cu8", *RADIO_FLAGS, "--label-by", "address", "--label", "a"), "--label-by"),
        (("a.cu8", *RADIO_FLAGS, "--keep", "cut"), "--keep"),
        (("a.cu8", *RADIO_FLAGS, "--offsets", "5k"), "--offsets"),
        (("a.cu8", *RADIO_FLAGS, "--channels", "868.1M"), "--center"),
        (("a.cu8", *RADIO_FLAGS, "--channels", "868.1M", "--center", "915M"), "--channels"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, output, arguments, message):
    for name in ("a.cu8", "a.sigmf.gz"):
        (tmp_path / name).write_bytes(bytes(100))
    soundfile.write(tmp_path / "audio.wav", np.zeros((100, 2)), 48_000)
    with pytest.raises(ChirpmarkError, match=message):
        invoke_cli("extract", *arguments, "-o", output)
    assert not output.exists()
