"""Each baseline through the Python interface, against the default method."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from harness import Row, best_s

import chirpmark

EXPERIMENTS = "vmd_statistics", "hilbert_hog", "fft_cnn", "iq_cnn", "transformer"
SMALL_RUN = "dataset.bursts_per_device=40", "trainer.max_epochs=1", "robustness=false"


def measure_method(*overrides: str) -> dict[str, float]:
    # A warm-up run excludes imports and JIT compilation.
    chirpmark.train(*overrides, *SMALL_RUN, "dataset.devices=2", "dataset.seed=1")
    start = time.perf_counter()
    model = chirpmark.train(
        *overrides, *SMALL_RUN, f"paths.cache={tempfile.mkdtemp(dir='.')}"
    ).model
    seconds = {"`train` on 400 bursts, one epoch": time.perf_counter() - start}
    bursts = chirpmark.load_dataset(*SMALL_RUN, "dataset.path=another_day").data[::2]
    for name, call in {
        "`identify` of one burst": partial(model.identify, bursts[0]),
        "`embed` of 200 bursts": partial(model.embed, bursts),
    }.items():
        seconds[name] = best_s(call, budget_s=0.3, warm_up=False)
    return seconds


def iter_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        default_seconds = measure_method()
        for name in EXPERIMENTS:
            for work, seconds in measure_method(f"experiment={name}").items():
                yield Row(f"{work}, `{name}`", "the default method", seconds, default_seconds[work])
