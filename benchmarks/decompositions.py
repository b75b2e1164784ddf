"""EMD, EWT, successive VMD and the baselines' features and classifiers, on one thread."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, best_s, one_thread
from PyEMD import EMD
from pysdkit import EWT, SVMD
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from stock import generate_noisy_bursts

from chirpmark import Batch, ModeResidualTransformer
from chirpmark.core.arrays import Array
from chirpmark.core.registry import build_component
from chirpmark.datasets.simulated import Simulated
from chirpmark.dsp.instantaneous import compute_instantaneous_statistics
from chirpmark.pipeline.preprocessor import build_stages

PEERS = {
    "emd": ("EMD-signal", EMD(FIXE=10).emd),
    "ewt": ("PySDKit", EWT(K=8).fit_transform),
    "svmd": ("PySDKit", SVMD(max_modes=4).fit_transform),
}
BURSTS_PER_DEVICE = 500


def iter_rows() -> Iterator[Row]:
    with one_thread():
        yield from _measure_decompositions()
        yield from _measure_preprocessing()
        yield from _measure_baselines()


def _measure_decompositions() -> Iterator[Row]:
    for method, (peer, decompose) in PEERS.items():
        for samples in 256, 8192:
            signal = generate_noisy_bursts(1, samples, seed=1)[0].real.astype(float)
            ours_s = best_s(
                partial(ModeResidualTransformer(method).transform, signal), budget_s=0.3
            )
            theirs_s = best_s(partial(decompose, signal), budget_s=0.5, warm_up=False)
            yield Row(f"{method.upper()} residual, {samples:,} samples", peer, ours_s, theirs_s)


def _measure_preprocessing() -> Iterator[Row]:
    """The goal is at most 5 times VMD's time, a ratio of 0.2."""
    dataset = Simulated(path="first_day", devices=10, bursts_per_device=BURSTS_PER_DEVICE)
    bursts = Batch.join(list(dataset.read(Path("first_day"))))
    seconds = {}
    for method in "vmd", *PEERS:
        _preprocess_bursts(bursts[::100], method)
        seconds[method] = best_s(
            partial(_preprocess_bursts, bursts, method), budget_s=2, warm_up=False
        )
    for method in PEERS:
        work = f"all preprocessing of {len(bursts):,} bursts with `preproc={method}`"
        yield Row(work, "`preproc=vmd`", seconds[method], seconds["vmd"], 0.2)


def _preprocess_bursts(batch: Batch, method: str) -> None:
    names = {"preproc": method, "spec": "stft", "selector": "lbp"}
    for stage in build_stages({kind: {"name": name} for kind, name in names.items()}).values():
        if stage.requires_fit:
            stage.fit(batch)
        batch = Batch.join([stage.transform(chunk) for chunk in batch.chunks()])


def _measure_baselines() -> Iterator[Row]:
    modes = generate_noisy_bursts(4, 8192, seed=2)
    functions = compute_instantaneous_statistics, _compute_stock_statistics
    ours_s, theirs_s = (best_s(partial(function, modes), budget_s=0.3) for function in functions)
    yield Row("instantaneous statistics of 4 modes", "scipy.stats", ours_s, theirs_s)

    labels = np.arange(3500) % 10
    x = (np.random.default_rng(0).normal(size=(3500, 36)) + np.eye(36)[labels]).astype(np.float32)
    for name, classifier in ("linear_svm", LinearSVC()), ("knn", KNeighborsClassifier(15)):
        model = build_component("model", {"name": name}, input_shape=(36,), n_classes=10)
        model.fit_arrays(x, labels)
        pipeline = make_pipeline(StandardScaler(), classifier).fit(x, labels)
        functions = model.predict_arrays, pipeline.predict
        ours_s, theirs_s = (
            best_s(partial(function, x[:1]), budget_s=0.3) for function in functions
        )
        yield Row(f"`model={name}` on one burst", "scikit-learn", ours_s, theirs_s)


def _compute_stock_statistics(modes: Array) -> list[list[Array]]:
    phase = np.unwrap(np.angle(modes))
    sequences = np.abs(modes), np.diff(phase), phase
    return [[f(x, axis=1) for f in (np.var, stats.skew, stats.kurtosis)] for x in sequences]
