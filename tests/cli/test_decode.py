"""`chirpmark decode` and `chirpmark simulate`, with the tools that open their output."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sigmf
import soundfile
from helpers.files import parse_json_lines
from helpers.lora_packets import create_packet_spec, encode_reference
from helpers.packets import encode_samples, synthesize_recording
from typer.testing import CliRunner

import chirpmark
from chirpmark import ChirpmarkError
from chirpmark.cli.main import app

RATE_HZ = 1e6
RATE = ("--sample-rate", "1M")
UPLINK = bytes.fromhex("40 32085f01 00 2100 02 8a22 a1a2a3a4")
JOIN_REQUEST = bytes.fromhex("00 0102030405060708 efcdab8967452301 0100 a1a2a3a4")
MESHTASTIC = bytes.fromhex("ffffffff 009b63da 78563412 63 08 00 00 c0ffee")
ADDRESSES = ["015F0832", "0123456789ABCDEF", "DA639B00", None]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def specs():
    symbols = [encode_reference(payload, 7) for payload in (UPLINK, JOIN_REQUEST, MESHTASTIC)]
    # A valid block from another payload leaves only the CRC to detect the error.
    corrupt = symbols[0][:13] + encode_reference(bytes(len(UPLINK)), 7)[13:18] + symbols[0][18:]
    return [
        create_packet_spec(frame, 9000 + 90_000 * index, 3, 2e5, sync_word=sync_word)
        for index, (frame, sync_word) in enumerate(
            zip([*symbols, corrupt], [0x34, 0x34, 0x2B, 0x34], strict=True)
        )
    ]


@pytest.fixture
def recording(specs, tmp_path):
    encode_samples(synthesize_recording(specs, RATE_HZ), "cu8").tofile(tmp_path / "air.cu8")
    return tmp_path / "air.cu8"


def test_json_has_the_keys_of_inspect_and_the_decoded_fields(recording, tmp_path):
    packets = parse_json_lines(invoke_cli("decode", recording, *RATE, "--json"))
    inspected = invoke_cli("inspect", recording, *RATE, "--json", "-o", tmp_path / "air.png")

    assert [packet["address"] for packet in packets] == ADDRESSES
    assert [packet["crc_ok"] for packet in packets] == [True, True, True, False]
    assert [packet["protocol"] for packet in packets] == ["lorawan", "lorawan", "meshtastic", None]
    assert [packet["frame_counter"] for packet in packets] == [33, None, None, None]
    assert packets[0]["payload_hex"] == UPLINK.hex()
    assert packets[0].items() >= parse_json_lines(inspected)[0].items()


def test_text_output_has_one_line_for_each_packet(recording):
    lines = invoke_cli("decode", recording, *RATE).stdout.splitlines()
    assert len(lines) == 4 and "015F0832" in lines[0] and lines[0].endswith(UPLINK.hex())


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_tshark_reads_the_same_fields_from_the_pcap(recording, tmp_path):
    pcap = tmp_path / "air.pcap"
    channel = ("--center", "867.9M", "--channels", "868.1M")
    invoke_cli("decode", recording, *RATE, *channel, "--pcap", pcap)
    fields = ["frame.time_epoch", "loratap.channel.frequency", "loratap.channel.sf"]
    fields += ["loratap.syncword", "lorawan.fhdr.devaddr", "lorawan.join_request.deveui"]
    command = ["tshark", "-n", "-r", pcap, "-T", "fields", *(f"-e{field}" for field in fields)]

    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert [line.split("\t") for line in output.splitlines()] == [
        ["0.009000000", "868100000", "7", "0x34", "0x015f0832", ""],
        ["0.099000000", "868100000", "7", "0x34", "", "01:23:45:67:89:ab:cd:ef"],
        ["0.189000000", "868100000", "7", "0x2b", "", ""],
    ]


@pytest.mark.parametrize("suffix", [".cu8", ".wav"])
def test_sigmf_package_validates_the_annotations_and_reads_the_samples(
    recording, specs, tmp_path, suffix
):
    samples = synthesize_recording(specs, RATE_HZ)
    soundfile.write(tmp_path / "air.wav", samples.view("f4").reshape(-1, 2), int(RATE_HZ))
    output = tmp_path / "annotated" / "air.sigmf-meta"

    invoke_cli(
        "decode", recording.with_suffix(suffix), *RATE, "--center", "868M", "--sigmf", output
    )

    annotated = sigmf.fromfile(output)
    annotated.validate()
    np.testing.assert_allclose(annotated.read_samples(), samples, atol=0.015)
    assert output.with_suffix(".sigmf-data").is_symlink() == (suffix == ".cu8")
    for annotation, spec, address in zip(
        annotated.get_annotations(), specs, ADDRESSES, strict=True
    ):
        start, count = annotation["core:sample_start"], annotation["core:sample_count"]
        assert (start, start + count) == pytest.approx(
            (spec.start_sample, spec.end_sample(RATE_HZ)), abs=2
        )
        lower_hz = 868e6 + spec.offset_hz - 62_500
        assert annotation["core:freq_lower_edge"] == pytest.approx(lower_hz, abs=50)
        assert annotation["core:label"] == (address or "LoRa SF7")
    assert len(parse_json_lines(invoke_cli("decode", output, "--json"))) == 4


def test_annotations_follow_a_retune_and_keep_the_start_time(recording, specs, tmp_path):
    captures = [
        {"core:sample_start": 0, "core:frequency": 868e6},
        {"core:sample_start": 185_000, "core:frequency": 433e6},
    ]
    captures[0]["core:datetime"] = "2026-03-01T12:00:00.250000Z"
    fields = {"core:datatype": "cu8", "core:sample_rate": RATE_HZ}
    recording.rename(tmp_path / "in.sigmf-data")
    (tmp_path / "in.sigmf-meta").write_text(json.dumps({"global": fields, "captures": captures}))

    invoke_cli("decode", tmp_path / "in.sigmf-meta", "--sigmf", tmp_path / "out")

    annotated = sigmf.fromfile(tmp_path / "out.sigmf-meta")
    annotated.validate()
    assert annotated.get_captures()[0] == captures[0]
    centers_hz = [
        annotation["core:freq_upper_edge"] - 62_500 - spec.offset_hz
        for annotation, spec in zip(annotated.get_annotations(), specs, strict=True)
    ]
    assert centers_hz == pytest.approx([868e6, 868e6, 433e6, 433e6], abs=50)


def test_annotated_recording_is_listed_once_in_its_directory(recording, tmp_path):
    invoke_cli("decode", recording, *RATE, "--sigmf", tmp_path / "annotated")
    assert len(parse_json_lines(invoke_cli("decode", tmp_path, *RATE, "--json"))) == len(ADDRESSES)


@pytest.mark.parametrize(("flag", "name"), [("--pcap", "a.pcap"), ("--sigmf", "a.sigmf-meta")])
def test_existing_output_is_replaced_only_with_force(recording, tmp_path, flag, name):
    (output := tmp_path / name).touch()
    with pytest.raises(ChirpmarkError, match="--force"):
        invoke_cli("decode", recording, *RATE, flag, output)
    with pytest.raises(ChirpmarkError, match="--sample-rate"):
        invoke_cli("decode", recording, flag, output, "--force")
    assert output.stat().st_size == 0
    invoke_cli("decode", recording, *RATE, flag, output, "--force")
    assert output.stat().st_size > 100


def test_output_never_replaces_an_input(recording, tmp_path):
    meta = tmp_path / "net.sigmf-meta"
    invoke_cli("simulate", meta, "--duration", 0.1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments in [
        (recording, *RATE, "--pcap", recording),
        (tmp_path, *RATE, "--pcap", recording),
        (meta, "--pcap", meta.with_suffix(".sigmf-data")),
        (meta, "--sigmf", meta),
        (meta.with_suffix(".sigmf-data"), "--sigmf", tmp_path / "net"),
    ]:
        with pytest.raises(ChirpmarkError):
            invoke_cli("decode", *arguments, "--force")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_status_is_1_without_a_decodable_packet(recording, tmp_path):
    np.zeros(100_000, np.complex64).tofile(tmp_path / "silence.cf32")
    invoke_cli("extract", recording, *RATE, "--label", "a", "-o", tmp_path / "bursts.h5")
    for arguments in [(tmp_path / "silence.cf32", *RATE), (tmp_path / "bursts.h5",)]:
        result = invoke_cli("decode", *arguments)
        assert (result.exit_code, result.stdout) == (1, "")


def test_simulated_recording_decodes_to_its_annotations(tmp_path):
    meta = tmp_path / "net.sigmf-meta"
    network = ("--sensors", 3, "--duration", 0.6, "--interval", 0.6, "--impostor", 0)
    invoke_cli("simulate", meta, *network, "--sf", "7,8", "--channels", "868.1M,868.3M", *RATE)
    sigmf.fromfile(meta).validate()
    annotations = json.loads(meta.read_text())["annotations"]

    packets = parse_json_lines(invoke_cli("decode", meta, "--json"))

    assert [p["payload_hex"] for p in packets] == [a["core:comment"] for a in annotations]
    assert sorted(p["address"] for p in packets) == ["260B0001", "260B0001", "260B0002", "260B0003"]


@pytest.mark.parametrize(
    "arguments",
    [("--sf", "7,x"), ("--snr", "30:10"), ("--sensors", 0), ("--sample-rate", "1M")],
)
def test_simulate_names_an_invalid_flag_and_writes_nothing(tmp_path, arguments):
    with pytest.raises(ChirpmarkError, match=arguments[0]):
        invoke_cli("simulate", tmp_path / "net.cu8", *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_live_pipe_is_decoded_before_it_ends_without_training_libraries(recording):
    command = [sys.executable, "-X", "importtime", "-m", "chirpmark", "decode", "-", *RATE]
    with (
        recording.with_suffix(".log").open("w+") as log,
        subprocess.Popen(
            [*command, "--format", "cu8", "--json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        process.stdin.write(recording.read_bytes() + b"\x7f\x80" * int(RATE_HZ))
        process.stdin.flush()
        packets = [json.loads(process.stdout.readline()) for _ in ADDRESSES]
        process.stdin.close()
        assert process.wait() == 0
        log.seek(0)
        modules = {line.rpartition("|")[2].strip() for line in log}
    assert [packet["address"] for packet in packets] == ADDRESSES
    assert "numba" in modules and not modules & {"torch", "pytorch_lightning", "mlflow", "hydra"}


@pytest.mark.slow
def test_one_recording_of_a_hopping_network_trains_a_model_of_its_addresses(project, monkeypatch):
    monkeypatch.chdir(project)
    network = ("--duration", 5.7, "--interval", 0.4, "--sample-rate", "1.8M")
    invoke_cli("simulate", "network.sigmf-meta", *network)

    run = chirpmark.train(
        "experiment=phase",
        "dataset=folder",
        "dataset.label_by=address",
        "dataset.path=network.sigmf-meta",
    )

    assert set(run.model.devices) == {f"{0x260B0001 + index:08X}" for index in range(20)}
    # Chance is 0.05, and each sensor has only ten training packets.
    assert run.metrics["test/accuracy"] > 0.5
