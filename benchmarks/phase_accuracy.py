"""Balanced accuracy of the payload-independent phase fingerprint (`symbols=auto`).

python benchmarks/phase_accuracy.py TRAIN[,TRAIN] TEST   directories of Heltec bursts
python benchmarks/phase_accuracy.py                      simulated devices
python benchmarks/phase_accuracy.py --notch TRAIN TEST   what the receiver's notch reveals
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from chirpmark.core.arrays import group_rows_by_label
from chirpmark.core.registry import build_component
from chirpmark.core.types import Batch, Radio
from chirpmark.datasets.simulated import Simulated
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.dsp.phase.features import get_feature_extractor
from chirpmark.dsp.phase.notch import compute_residuals
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.extraction.packet_features import PACKET_OPTIONS, measure_packet_features
from chirpmark.lora.network import SimulatedNetwork
from chirpmark.lora.network_samples import simulate_isolated_packets
from chirpmark.lora.receiver import decode_stream
from chirpmark.stages.align import Align, correct_bursts

HELTEC = Radio(7, 250e3, 250e3, "auto")
TRAINING_FRACTION = 0.8  # As in a run, which validates on the rest.
SAMPLE_RATE_HZ = 250e3


class PhaseClassifier:
    def __init__(self, bursts: Batch, *, cfo: bool = False) -> None:
        groups = group_rows_by_label(bursts.columns["label"]).values()
        train = bursts[np.concatenate([g[: int(TRAINING_FRACTION * len(g))] for g in groups])]
        self.stage = build_component("preproc", {"name": "phase", "cfo": cfo, "precision": True})
        self.stage.fit(train)
        self.gallery = build_component("gallery", {"name": "phase"})
        self.gallery.fit(self.stage.transform(train).data, train.columns["label"])

    def score_bursts(self, bursts: Batch) -> float:
        """Return the balanced accuracy. A rejected burst counts as an error."""
        embedded = Batch.join([self.stage.transform(chunk) for chunk in bursts.chunks()])
        scores = self.gallery.match_embeddings(embedded.data)[0]
        labels = np.array(self.gallery.devices)[scores.argmax(axis=1)]
        return score_labels(bursts, np.where(embedded.columns["reason"] == "", labels, ""))


def score_labels(bursts: Batch, y_pred: np.ndarray) -> float:
    groups = group_rows_by_label(bursts.columns["label"])
    return float(np.mean([np.mean(y_pred[rows] == label) for label, rows in groups.items()]))


def read_heltec(directories: str) -> Batch:
    files = [
        file for name in directories.split(",") for file in sorted(Path(name).glob("*/*.cfile"))
    ]
    bursts = np.array([np.fromfile(file, np.complex64) for file in files])
    labels = np.array([file.parent.name for file in files])
    return Align().transform(Batch(bursts, HELTEC, {"label": labels}))


def simulate_recording(sf: int, recording: str, count: int) -> Batch:
    radio = {"sf": sf, "sample_rate_hz": SAMPLE_RATE_HZ, "symbols": "auto"}
    dataset = Simulated(path=recording, devices=10, bursts_per_device=count, radio=radio)
    return Batch.join([Align().transform(chunk) for chunk in dataset.read(Path(recording))])


def receive_packets(network: SimulatedNetwork) -> Batch:
    """Return each packet's preamble, with the features of the whole packet as a column."""
    batches = []
    for truth, samples in simulate_isolated_packets(network, SAMPLE_RATE_HZ, padding_symbols=1):
        detector = PacketDetector(SAMPLE_RATE_HZ, sf=truth.sf, bandwidth_hz=truth.bandwidth_hz)
        ((packet, decoded),) = decode_stream(
            detector, detector.process_chunks([samples]), PACKET_OPTIONS
        )
        columns = {"label": np.array([truth.address])}
        columns["packet_features"] = measure_packet_features(decoded)[None]
        batches.append(Batch(packet.samples[None], Radio(truth.sf, symbols="auto"), columns))
    return Align().transform(Batch.join(batches))


def drop_packet_features(batch: Batch) -> Batch:
    return batch.with_columns(packet_features=batch.columns["packet_features"] * np.nan)


def report_simulated() -> None:
    classifier = PhaseClassifier(simulate_recording(7, "first_day", 200))
    for sf in 7, 9, 12:
        accuracy = classifier.score_bursts(simulate_recording(sf, "another_day", 20))
        print(f"10 devices at 48 dB, trained at SF7, tested at SF{sf}: {accuracy:.3f}")

    network = SimulatedNetwork(sensor_count=10, duration_s=120, snr_db=(30, 30))
    train = receive_packets(network)
    whole, preamble = PhaseClassifier(train), PhaseClassifier(drop_packet_features(train))
    print("| SNR, dB | preamble | whole 20-byte packet, 6 dB weaker |\n|---|---|---|")
    for snr_db in 26, 20, 14:
        strong, weak = (
            receive_packets(replace(network, snr_db=(level, level), traffic_seed=1))
            for level in (snr_db, snr_db - 6)
        )
        accuracies = preamble.score_bursts(drop_packet_features(strong)), whole.score_bursts(weak)
        print(f"| {snr_db} | {accuracies[0]:.3f} | {accuracies[1]:.3f} |")


def score_plain_lda(train: Batch, test: Batch, *, keeps_notch: bool) -> float:
    """Score shrinkage LDA on every sample's phase error, less a cubic in the delay."""
    radio = replace(train.radio, symbols=train.columns["symbols"][0].tolist())
    template = get_feature_extractor(radio).estimate_template(correct_bursts(train, radio))
    errors, cubics = [], []
    for batch in train, test:
        bursts = correct_bursts(batch, radio)
        residuals = bursts - template if keeps_notch else compute_residuals(bursts, template, 1)
        errors.append((residuals * template.conj()).imag)
        cubics.append(np.vander((batch.columns["delay_samples"] + 0.5) % 1 - 0.5, 4))
    slopes = np.linalg.lstsq(cubics[0], errors[0])[0]
    gallery = build_component("gallery", {"name": "gaussian"})
    gallery.fit(errors[0] - cubics[0] @ slopes, train.columns["label"])
    scores = gallery.match_embeddings(errors[1] - cubics[1] @ slopes)[0]
    return score_labels(test, np.array(gallery.devices)[scores.argmax(axis=1)])


def simulate_notched_pair(cfos_hz: tuple[float, float], radio: Radio, seed: int) -> Batch:
    """Return preambles of two transmitters that differ only in CFO, behind a notch and a spike."""
    rng, device = np.random.default_rng(seed), draw_impairments(np.random.default_rng(0))
    devices = [replace(device, cfo_hz=cfo_hz, warm_up_hz=0) for cfo_hz in cfos_hz]
    preamble = replace(radio, symbols=(0,) * 8)
    bursts = [simulate_bursts(d, preamble, np.arange(200), snr_db=30, rng=rng) for d in devices]
    notched = (lfilter([1, -1], [1, -0.987], np.vstack(bursts)) + 0.1).astype(np.complex64)
    return Align().transform(Batch(notched, radio, {"label": np.repeat(["a", "b"], 200)}))


def report_notch(train: Batch, test: Batch) -> None:
    for keeps_notch in True, False:
        accuracy = score_plain_lda(train, test, keeps_notch=keeps_notch)
        print(f"Plain LDA, keeps_notch={keeps_notch}: {accuracy:.3f}")
    for cfos_hz, symbols in product([(-2100, -2500), (-2100, 9000)], [(0,) * 8, "auto"]):
        radio = Radio(sample_rate_hz=SAMPLE_RATE_HZ, symbols=symbols)
        first, second = (simulate_notched_pair(cfos_hz, radio, seed) for seed in (0, 1))
        print(f"CFOs {cfos_hz} Hz, {radio}: {PhaseClassifier(first).score_bursts(second):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", nargs="*")
    parser.add_argument("--notch", action="store_true")
    arguments = parser.parse_args()
    match arguments.directories:
        case []:
            report_simulated()
        case [train, test] if arguments.notch:
            report_notch(read_heltec(train), read_heltec(test))
        case [train, test]:
            train, test = read_heltec(train), read_heltec(test)
            for cfo in False, True:
                print(f"cfo={cfo}: {PhaseClassifier(train, cfo=cfo).score_bursts(test):.3f}")
        case _:
            parser.error("expected TRAIN and TEST, or neither")


if __name__ == "__main__":
    main()
