"""Open-set error rates on the Heltec recordings and on simulated devices, as Markdown tables.

python benchmarks/open_set.py HELTEC OUTPUT [--jobs N] [--only REGEX]

HELTEC contains wired/, wired_late/ and room/. Each job trains one model and saves it under OUTPUT,
with the distances and SNRs of its test bursts. A finished job is not run again, and the tables are
always computed with the current decision rule.
"""

import argparse
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from pathlib import Path

import numpy as np

from chirpmark import Batch, load_model
from chirpmark.datasets.simulated import Simulated
from chirpmark.dsp.channel import add_noise, compute_phasor
from chirpmark.dsp.chirps import synthesize_ideal_burst
from chirpmark.evaluation import metrics
from chirpmark.inference.bundle import Bundle
from chirpmark.inference.embedding import ModelOutputs
from chirpmark.pipeline.preprocessor import Preprocessor
from chirpmark.training.composition import compose_settings, quote_value
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.fitting import train_bundle
from chirpmark.training.splits import create_splits

PHASE_METHODS = {
    "phase": ["experiment=phase"],
    "phase_cfo": ["experiment=phase", "preproc.cfo=true"],
}
BASELINES = "shen", "vmd_statistics", "hilbert_hog", "fft_cnn", "iq_cnn", "transformer"
METHODS = PHASE_METHODS | {"default": []} | {name: [f"experiment={name}"] for name in BASELINES}
SECOND_HEADER = "dataset.radio.symbols=[89,13,1,61,117,17,89,85]"
SIMULATED_UNKNOWN = "dataset.unknown=[sim16,sim17,sim18,sim19,sim20]"
SNRS_DB = 40, 30, 20, 10, 0
POPULATION = "500 other devices at {} dB"  # Five unknown devices say little about a rate of 1%.
ACCURACY_SNRS_DB = 60, 40, 30, 20
OUTPUT_KEYS = "scores", "gallery_indices", "distances"
QUALITY_COLUMNS = "label", "snr_db", "sir_db", "is_overlapped"
COLUMNS = {
    "true_accept_rate": "enrolled: accepted",
    "misidentification_rate": "wrong label",
    "false_alarms": "rejected",
    "misses": "unknown: accepted",
    "true_reject_rate": "rejected",
    "auc": "AUC",
    "balanced_accuracy": "closed-set accuracy",
}


@dataclass(frozen=True)
class Job:
    """One model. Jobs that differ only in `replicate` are averaged."""

    data: str
    method: str
    replicate: str
    overrides: list[str]
    extra_tests: tuple[int | str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.data}/{self.method}/{self.replicate}"


def iter_jobs(heltec: Path) -> Iterator[Job]:
    wired, late, room = (
        quote_value(heltec.absolute() / n) for n in ("wired", "wired_late", "room")
    )
    to_room = [f"dataset.path={wired}", f"dataset.test_path={room}"]
    recordings = {
        "room": to_room,
        "room_100_bursts": [*to_room, "dataset.bursts_per_device=100"],
        "wired_late": [f"dataset.path={late}", SECOND_HEADER],
    }
    for data, paths in recordings.items():
        for method, overrides in METHODS.items():
            if data == "wired_late" and method in BASELINES:
                continue
            pairs = combinations("ABCDEF", 2) if method in PHASE_METHODS else ("AB", "CD", "EF")
            for first, second in pairs:
                unknown = f"dataset.unknown=[esp32{first},esp32{second}]"
                yield Job(
                    data, method, first + second, [*overrides, "dataset=heltec", *paths, unknown]
                )
    for method in *PHASE_METHODS, "default":
        overrides = [*METHODS[method], "dataset.devices=20", SIMULATED_UNKNOWN]
        tests = *SNRS_DB, "collisions", "ideal", *map(POPULATION.format, (48, *SNRS_DB))
        yield Job("simulated_20", method, "0", overrides, tests)
        for snr_db in SNRS_DB:
            noisy = [*overrides, f"dataset.snr_db={snr_db}", "dataset.bursts_per_device=200"]
            tests = (POPULATION.format(snr_db),)
            yield Job(f"simulated_20_trained_at_{snr_db}db", method, "0", noisy, tests)
    yield Job("simulated_10", "default", "0", [], ACCURACY_SNRS_DB)
    for snr_db in ACCURACY_SNRS_DB:
        yield Job(
            f"simulated_10_trained_at_{snr_db}db", "default", "0", [f"dataset.snr_db={snr_db}"]
        )


@cache
def simulate_population() -> Batch:
    """Return one noiseless burst of each of 500 devices that no model has enrolled."""
    devices = [f"sim{number}" for number in range(21, 521)]
    dataset = Simulated(path="another_day", devices=devices, snr_db=150, bursts_per_device=1)
    return Batch.join(list(dataset.read(Path("another_day"))))


def simulate_test(config: ExperimentConfig, clean: Batch, condition: int | str) -> Batch:
    """Return other devices, ideal chirps, `clean` with interferers, or fresh bursts at an SNR."""
    radio, rng = clean.radio, np.random.default_rng(0)
    time_s = np.arange(radio.burst_samples) / radio.sample_rate_hz
    if match := re.fullmatch(POPULATION.format(r"(\d+)"), str(condition)):
        population, rate = simulate_population(), radio.samples_per_chip
        noisy = add_noise(population.data, float(match[1]), samples_per_chip=rate, rng=rng)
        return population.with_data(noisy)
    if condition == "ideal":
        chirps = synthesize_ideal_burst(radio).astype(np.complex64)
        chirps = chirps * compute_phasor(np.outer(rng.uniform(-30e3, 30e3, 200), time_s))
        snr_db = rng.uniform(0, 100, 200)
        data = add_noise(chirps, snr_db, samples_per_chip=radio.samples_per_chip, rng=rng)
        return Batch(data, radio, {"label": np.full(200, "ideal")})
    if condition == "collisions":
        # Another packet of SF7 to SF9 is 0 to 40 dB weaker, and starts or ends within the burst.
        clean = clean[::3]
        data = clean.data.copy()
        for burst in data:
            sf = int(rng.integers(7, 10))
            other = replace(radio, sf=sf, symbols=rng.integers(0, 1 << sf, 8).tolist())
            interferer = np.roll(synthesize_ideal_burst(other), rng.integers(radio.burst_samples))
            interferer = interferer[: len(burst)] * compute_phasor(
                rng.uniform(-30e3, 30e3) * time_s
            )
            interferer[: rng.integers(len(burst) * 9 // 10)] = 0
            gain = np.abs(burst).mean() * 10 ** (-rng.uniform(0, 40) / 20)
            burst += gain * np.roll(interferer, rng.integers(2) * np.count_nonzero(interferer))
        return Batch(data, radio, {"label": clean.columns["label"]})

    settings = {"path": "another_day", "devices": config.dataset.devices, "snr_db": condition}
    dataset = Simulated(**settings, bursts_per_device=40, test_bursts_per_device=40)
    return Batch.join(list(dataset.read(Path("another_day"))))


def measure_bursts(bundle: Bundle, bursts: Batch) -> dict[str, np.ndarray]:
    """Return what the decision rule needs of each usable burst."""
    chunks = (Preprocessor(bundle.stages).transform(chunk)[0] for chunk in bursts.chunks())
    batch = Batch.join(list(filter(len, chunks)))
    outputs = list(bundle.iter_outputs(batch.data))
    arrays = {key: np.concatenate([getattr(item, key) for item in outputs]) for key in OUTPUT_KEYS}
    return arrays | {key: batch.columns[key] for key in QUALITY_COLUMNS}


def run_job(job: Job, output: Path) -> None:
    directory = output / job.name
    if (directory / "tests.npz").exists():
        return
    shutil.rmtree(directory, ignore_errors=True)
    cache_path = f"paths.cache={quote_value(output.absolute() / 'cache')}"
    config = ExperimentConfig(compose_settings([*job.overrides, cache_path]))
    splits = create_splits(config)
    bundle = train_bundle(config, splits, directory, lambda *_: None, False).bundle
    bundle.save(directory / "model")
    for checkpoint in directory.glob("*.ckpt"):
        checkpoint.unlink()
    clean = Batch.join(list(splits["test"].iter_chunks(bundle.radio)))
    arrays = {}
    for condition in "test", *job.extra_tests:
        bursts = clean if condition == "test" else simulate_test(config, clean, condition)
        arrays |= {f"{condition}.{k}": v for k, v in measure_bursts(bundle, bursts).items()}
    np.savez(directory / "tests.npz", **arrays)


def score_job(job: Job, output: Path) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the name and the metrics of each of a finished job's tests."""
    bundle = load_model(output / job.name)
    rule = bundle.create_decision_rule()
    with np.load(output / job.name / "tests.npz") as file:
        for condition in "test", *job.extra_tests:
            arrays = {k.partition(".")[2]: file[k] for k in file if k.startswith(f"{condition}.")}
            outputs = ModelOutputs(np.empty(0), *map(arrays.get, OUTPUT_KEYS))
            predictions = rule.predict(outputs, arrays)
            y_true = metrics.encode_labels(arrays["label"], bundle.devices)
            y_pred = arrays["scores"].argmax(axis=1)
            decisions = np.array([prediction.decision for prediction in predictions])
            values = metrics.compute_decision_rates(y_true, y_pred, decisions)
            if (y_true >= 0).any():
                values["balanced_accuracy"] = metrics.compute_balanced_accuracy(y_true, y_pred)
            if (y_true >= 0).any() and (y_true < 0).any():
                values |= metrics.compute_open_set_metrics(arrays["distances"], y_true < 0)
            suffix = f", at {condition} dB" if isinstance(condition, int) else f", {condition}"
            yield job.data + ("" if condition == "test" else suffix), values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heltec", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="processes that train in parallel")
    parser.add_argument("--only", default="", help="a regular expression on DATA/METHOD/REPLICATE")
    arguments = parser.parse_args()
    jobs = [job for job in iter_jobs(arguments.heltec) if re.search(arguments.only, job.name)]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.process_cpu_count() // arguments.jobs)))
    with ProcessPoolExecutor(arguments.jobs) as pool:
        map_jobs = pool.map if arguments.jobs > 1 else map
        list(map_jobs(partial(run_job, output=arguments.output), jobs))

    results = defaultdict(list)
    for job in jobs:
        for data, values in score_job(job, arguments.output):
            results[data, job.method].append(values)
    header = "data", "method", "models", *COLUMNS.values()
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for (data, method), rows in results.items():
        cells = [
            f"{np.mean([r[key] for r in rows]):.3f}" if key in rows[0] else "" for key in COLUMNS
        ]
        print(f"| {data} | {method} | {len(rows)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
