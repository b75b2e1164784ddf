"""End-to-end run times, against the same recipe on stock libraries.

The stock recipe's time is extrapolated from samples, as a lower bound: its preprocessing scales
perfectly over the cores, it shares VMD across a sweep, and it excludes startup, simulation,
alignment, decision trees, tracking, the gallery and the robustness test. Each run has two rows: the
recipe with its augmented copies of the training bursts, and the paper's recipe, which has none.

`experiment=phase` is compared with version 0.1.0, from the checkout that `CHIRPMARK_RELEASE` names,
or else from this repository's history.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from harness import Row, best_s, one_thread
from network import (
    BATCH,
    create_inference_step,
    create_network,
    create_training_step,
    generate_images,
)
from scipy.signal import ShortTimeFFT
from scipy.signal.windows import gaussian
from stock import compute_stock_residual, compute_stock_tile_features

import chirpmark
from chirpmark.core.arrays import Array
from chirpmark.core.threads import get_core_count
from chirpmark.datasets.simulated import Simulated
from chirpmark.runs.run_directory import find_runs, read_run

BASELINE = "the recipe on stock libraries"
RELEASE_COMMIT = "b184ab8"
INPUT_SHAPES = {128: (64, 64), 256: (128, 32)}


@cache
def simulate_bursts() -> Array:
    dataset = Simulated(path="first_day", devices=4, bursts_per_device=1)
    return chirpmark.Batch.join(list(dataset.read(Path("another_day")))).data


def compute_stock_image(burst: Array, ws: int) -> Array:
    stft = ShortTimeFFT(gaussian(ws, (ws - 1) / 5), ws // 2, 1.0, fft_mode="centered")
    magnitude = np.abs(stft.stft(burst, 0, 2 * len(burst) // ws))
    return np.rint(255 * magnitude / magnitude.max()).astype(np.uint8)


@cache
def time_stock_vmd(n_modes: int) -> float:
    with one_thread():
        return best_s(lambda: compute_stock_residual(simulate_bursts(), n_modes)) / len(
            simulate_bursts()
        )


@cache
def time_stock_image(ws: int) -> tuple[float, float]:
    """Return the seconds of one burst's spectrogram, and of its tile features."""
    image = compute_stock_image(simulate_bursts()[0], ws)
    with one_thread():
        spectrogram_s = best_s(lambda: compute_stock_image(simulate_bursts()[0], ws), budget_s=0.3)
        return spectrogram_s, best_s(lambda: compute_stock_tile_features(image[None]), budget_s=0.3)


@cache
def time_stock_network(ws: int) -> tuple[float, float]:
    """Return the seconds per image of a training step, and of a forward pass."""
    model, x = (
        create_network(INPUT_SHAPES[ws], "direct").eval(),
        generate_images(BATCH, INPUT_SHAPES[ws]),
    )
    forward_s = best_s(torch.inference_mode()(lambda: model(x)))
    return best_s(
        create_training_step(INPUT_SHAPES[ws], "direct"), budget_s=2
    ) / BATCH, forward_s / BATCH


def estimate_stock_seconds(directory: Path, *, is_augmented: bool) -> float:
    """Return the recipe's seconds for the bursts and epochs of the runs in `directory`."""
    total_s, decomposed = 0.0, set()
    for run in find_runs([directory]):
        metrics, config = run.metrics, run.record["config"]
        n_modes, ws = config["preproc"]["nm"], config["spec"]["ws"]
        train, val, test = (metrics[f"{split}/bursts"] for split in ("train", "val", "test"))
        (spectrogram_s, features_s), (step_s, forward_s) = (
            time_stock_image(ws),
            time_stock_network(ws),
        )
        per_burst_s = spectrogram_s + time_stock_vmd(n_modes) * (n_modes not in decomposed)
        decomposed.add(n_modes)
        inputs = train * (1 + is_augmented * config["augment"]["copies"])
        total_s += ((inputs + val + test) * per_burst_s + train * features_s) / get_core_count()
        total_s += metrics["train/epochs"] * (inputs * step_s + val * forward_s) + test * forward_s
    return total_s


def compare_with_stock(work: str, ours_s: float, directory: Path, goal: float) -> Iterator[Row]:
    for is_augmented, against in (True, BASELINE), (False, f"{BASELINE}, without augmentation"):
        stock_s = estimate_stock_seconds(directory, is_augmented=is_augmented)
        yield Row(work, against, ours_s, stock_s, goal)


def time_process(directory: Path, *arguments: str, checkout: Path | None = None) -> float:
    """Return the seconds of `chirpmark ARGUMENTS`, optionally with the code of another checkout."""
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "chirpmark", *arguments]
    environment = dict(os.environ)
    if checkout:
        paths = str(checkout.absolute() / "src"), environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    start = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def export_release(directory: Path) -> Path:
    if checkout := os.environ.get("CHIRPMARK_RELEASE"):
        return Path(checkout)
    command = "git", "archive", RELEASE_COMMIT, "src", "conf"
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extractall(directory, filter="data")
    return directory


def measure_phase_run(scratch: Path) -> Row:
    """Alternate between the two versions, each with an empty cache and a new MLflow database."""
    checkouts = None, export_release(scratch / "release")

    def time_run(checkout: Path | None, *overrides: str) -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as directory:
            arguments = "train", "experiment=phase", *overrides
            return time_process(Path(directory), *arguments, checkout=checkout)

    # A warm-up run excludes JIT compilation.
    for checkout in checkouts:
        time_run(checkout, "dataset.bursts_per_device=10")
    ours_s, release_s = np.min([[*map(time_run, checkouts)] for _ in range(2)], axis=0)
    return Row(
        "`experiment=phase`, 5,000 bursts, cold cache", "version 0.1.0", ours_s, release_s, 3
    )


def iter_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        yield measure_phase_run(Path(scratch))
        single, multi = Path(scratch, "one"), Path(scratch, "many")
        # A warm-up run excludes JIT compilation.
        time_process(multi, "train", "dataset.bursts_per_device=10", "trainer.max_epochs=1")

        cold_s = time_process(single, "train", "hydra.run.dir=cold")
        yield from compare_with_stock("`train.py`, cold cache", cold_s, single / "cold", 100)

        warm_s = time_process(single, "train", "hydra.run.dir=warm")
        model_s = read_run(single / "warm").metrics["time/model_s"]
        yield Row("`train.py`, warm cache", "its own `time/model_s`", warm_s, model_s, 0.9)

        model, forward = (
            chirpmark.load_model(single / "cold"),
            create_inference_step(INPUT_SHAPES[256], "direct"),
        )
        identify_s = best_s(lambda: [model.identify(burst) for burst in simulate_bursts()]) / len(
            simulate_bursts()
        )
        baseline_s = time_stock_vmd(4) + time_stock_image(256)[0] + best_s(forward)
        yield Row("`identify`, a loaded model, one burst", BASELINE, identify_s, baseline_s, 100)

        sweep = "-m", "preproc.nm=2,3,4,5", "spec.ws=128,256", "hydra.sweep.dir=sweep"
        sweep_s = time_process(multi, "train", *sweep)
        yield from compare_with_stock("the 8-run sweep, cold cache", sweep_s, multi / "sweep", 70)
