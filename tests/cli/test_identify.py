import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import sigmf
from helpers.packets import PacketSpec, encode_samples, synthesize_recording
from helpers.simulated_recordings import (
    DEVICES,
    RATE_HZ,
    SNR_DB,
    simulate_preambles,
    simulate_recording,
)
from helpers.training import (
    PHASE,
    read_csv_rows,
    run_cli,
    run_training,
    simulate_batch,
    start_cli,
    write_dataset_directory,
)

from chirpmark import load_model
from chirpmark.cli.main import app
from chirpmark.dsp.channel import add_noise

pytestmark = pytest.mark.slow


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A directory with a model of four simulated devices, trained on their recordings."""
    directory = tmp_path_factory.mktemp("recorded")
    for index, device in enumerate(DEVICES):
        (directory / f"fresh{index}_2400k.cu8").write_bytes(
            simulate_recording(device, 20, 100 + index)
        )
    for index, device in enumerate(DEVICES[:4]):
        (device_directory := directory / f"recordings/device{index}").mkdir(parents=True)
        (device_directory / "a.cu8").write_bytes(simulate_recording(device, 60, index))
    radio = "dataset.radio.sample_rate_hz=2400000", "dataset.radio.sf=7"
    run_training(directory, "dataset=folder", "dataset.path=recordings", *radio, *PHASE)
    return directory


def test_accuracy_on_new_recordings_matches_accuracy_on_simulated_bursts(recorded, project):
    files = [f"fresh{index}_2400k.cu8" for index in range(4)]
    output, _ = run_cli(recorded, "identify", "run/model", *files, "--sample-rate=2.4M", "--json")
    predictions = parse_json_lines(output)
    accuracy = np.mean([v["device"] == f"device{v['file'][5]}" for v in predictions])

    rng = np.random.default_rng(0)
    clean = simulate_batch(devices=4, count=80)
    bursts = np.vstack([simulate_preambles(device, 80, 8) for device in DEVICES[:4]])
    clean.data[:] = add_noise(bursts, SNR_DB, samples_per_chip=8, rng=rng)
    run = run_training(project, *write_dataset_directory(project / "clean", clean), *PHASE)
    expected = np.mean(
        [row["label"] == row["device"] for row in read_csv_rows(run / "predictions.csv")]
    )

    assert len(predictions) == 80 and accuracy >= max(0.9, expected - 0.05)
    keys = {"start_sample", "sf", "bandwidth_hz", "snr_db", "cfo_hz", "distance"}
    keys |= {"known", "decision", "reason"}
    assert keys <= predictions[0].keys()


def test_a_live_pipe_gets_each_prediction_before_it_ends(recorded):
    options = "--format=cu8", "--sample-rate=2.4M", "--json"
    process = start_cli(
        recorded, "identify", "run", "-", *options, stdin=subprocess.PIPE, text=False
    )
    other_sf = encode_samples(
        synthesize_recording([PacketSpec(start_sample=9000, sf=8)], RATE_HZ, 2_400_000), "cu8"
    )
    process.stdin.write(simulate_recording(DEVICES[1], 1, 7) + other_sf.tobytes())
    process.stdin.flush()
    first, second = (json.loads(process.stdout.readline()) for _ in range(2))
    process.communicate()

    assert first["device"] == "device1" and first["time"].endswith("+00:00")
    assert second["device"] is second["known"] is None and "SF8" in second["reason"]
    assert process.returncode == 0


def test_an_unknown_device_is_printed_then_enrolled(recorded, tmp_path):
    options = "--sample-rate=2.4M", "--sf=7"
    output, _ = run_cli(
        recorded,
        *("identify", "run", "fresh0_2400k.cu8", "fresh4_2400k.cu8", *options),
        *("--only-unknown", "--false-alarm=0.5"),
    )
    assert all("UNKNOWN" in line or "INCONCLUSIVE" in line for line in output.splitlines())
    assert output.count("fresh4") == 20 > output.count("fresh0")

    command = "enroll", "run", "--label=new", "-o", tmp_path / "new", *options, "fresh4_2400k.cu8"
    assert "clusters" in run_cli(recorded, *command, "fresh0_2400k.cu8", status=2)[1]
    run_cli(recorded, *command)
    assert "exists" in run_cli(recorded, *command, status=2)[1]
    (tmp_path / "later.cu8").write_bytes(simulate_recording(DEVICES[4], 10, 8))
    later = load_model(tmp_path / "new").identify(tmp_path / "later.cu8", sample_rate_hz=RATE_HZ)
    assert [prediction["device"] for prediction in later].count("new") >= 9


def test_noise_exits_with_status_1(recorded, tmp_path):
    (tmp_path / "noise.cu8").write_bytes(
        encode_samples(synthesize_recording([], RATE_HZ, 500_000), "cu8").tobytes()
    )
    arguments = "identify", "run", tmp_path / "noise.cu8", "--sample-rate=2.4M", "--json"
    output, messages = run_cli(recorded, *arguments, status=1)
    assert not output and "noise" in messages


def test_a_moved_bundle_repeats_the_run_in_a_new_process_without_lightning(trained, tmp_path):
    shutil.copytree(trained / "model", tmp_path / "moved model")
    write_dataset_directory(tmp_path / "data", simulate_batch())
    process = subprocess.run(
        [
            sys.executable,
            "-Ximporttime",
            "-m",
            "chirpmark",
            "identify",
            "moved model",
            "data",
            "--json",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    keys = "device", "distance", "decision"
    tested = [
        [str(v[key]) for key in keys] for v in parse_json_lines(process.stdout) if v["burst"] >= 32
    ]

    assert len(tested) == 24
    assert tested == [
        [row[key] for key in keys] for row in read_csv_rows(trained / "predictions.csv")
    ]
    assert "lightning" not in process.stderr and "mlflow" not in process.stderr


def test_a_closed_form_model_identifies_and_enrolls_without_torch(recorded, tmp_path):
    script = (
        "import sys; from chirpmark.cli.main import app\n"
        "common = ['run', 'fresh4_2400k.cu8', '--sf=7', '--sample-rate=2.4M']\n"
        "app(['identify', *common], standalone_mode=False)\n"
        "app(['enroll', *common, '--label=new', '-o', sys.argv[1]], standalone_mode=False)\n"
        "assert not {'torch', 'pytorch_lightning', 'mlflow', 'hydra'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "new"], cwd=recorded, check=True)
    assert load_model(tmp_path / "new").devices[-1] == "new"


def test_only_unknown_prints_another_spreading_factor_and_sigmf_has_every_packet(
    recorded, tmp_path, capsys
):
    packet = synthesize_recording([PacketSpec(start_sample=9000, sf=8)], RATE_HZ, 400_000)
    recording, annotations = tmp_path / "mixed_2400k.cu8", tmp_path / "out.sigmf-meta"
    recording.write_bytes(
        simulate_recording(DEVICES[1], 4, 7) + encode_samples(packet, "cu8").tobytes()
    )
    arguments = ["identify", recorded / "run", recording, "--only-unknown", "--sigmf", annotations]
    app([*map(str, arguments), "--sample-rate=2.4M"], standalone_mode=False)

    lines = capsys.readouterr().out.splitlines()
    (metadata := sigmf.fromfile(annotations)).validate()
    labels = [annotation["core:label"] for annotation in metadata.get_annotations()]
    assert "SF8" in lines[-1] and len(labels) == 5
    assert 0 < labels.count("device1") == 5 - len(lines)


def test_enroll_saves_the_packets_of_an_interrupted_pipe(recorded, tmp_path):
    arguments = "enroll", "run", "-", "--format=cu8", "--sample-rate=2.4M", "--sf=7", "--label=new"
    process = start_cli(
        recorded, *arguments, "-o", tmp_path / "new", stdin=subprocess.PIPE, text=False
    )
    # The write exceeds the pipe's capacity, so it returns only once the command is reading.
    process.stdin.write((recorded / "fresh4_2400k.cu8").read_bytes())
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=300) == 130
    process.communicate()
    assert load_model(tmp_path / "new").calibration.burst_counts[-1] >= 15


def test_a_bundle_remembers_how_its_packets_were_extracted(project):
    """Inverted packets that hop between two channels, classified with their CFO."""

    def write_recording(path, device, count, seed):
        codes = np.frombuffer(simulate_recording(device, count, seed), np.uint8)
        samples = ((codes.astype(np.float32) - 127.5) / 128).view(np.complex64).conj()
        channel_hz = (-300e3, 200e3)[seed % 2]
        samples = samples * np.exp(2j * np.pi * channel_hz / RATE_HZ * np.arange(len(samples)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_samples(samples, "cu8").tobytes())

    for index, device in enumerate(DEVICES[:2]):
        write_recording(project / f"data/device{index}/a.cu8", device, 24, 0)
    write_recording(project / "later.cu8", DEVICES[1], 8, 1)
    data = "dataset=folder", "dataset.path=data", "dataset.radio.sample_rate_hz=2400000"
    extraction = "dataset.center_hz=868.4e6", "dataset.channels_hz=[868.1e6,868.6e6]"
    extraction += "dataset.keep=[inverted]", "dataset.radio.sf=7", "preproc.cfo=true"
    bundle = load_model(run_training(project, *data, *extraction, *PHASE))

    predictions = bundle.identify(project / "later.cu8", sample_rate_hz=RATE_HZ)
    assert [(p["device"], p["channel_hz"]) for p in predictions] == [("device1", 868.6e6)] * 8
    assert any(p["known"] for p in predictions) and False not in [p["known"] for p in predictions]
