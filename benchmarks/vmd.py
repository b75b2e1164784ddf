"""VMD against the faster of two packages: 4 modes, 500 iterations, one thread."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import fast_vmdpy
import numpy as np
import vmdpy
from harness import Row, best_s, one_thread
from stock import generate_noisy_bursts

import chirpmark
from chirpmark.core.arrays import Array

ITERATIONS = 500
# alpha, tau, modes, no mode held at 0 Hz, a uniform start, and no early stop.
PEER_SETTINGS = 2000, 0.01, 4, 0, 1, 0.0
PEERS = {"fast-vmdpy": fast_vmdpy.VMD, "vmdpy": vmdpy.VMD}
BATCH = 128


def iter_rows() -> Iterator[Row]:
    """Take each side's best of two rounds: transient load would bias the ratio."""
    with one_thread():
        rounds = [list(_measure_rows()) for _ in range(2)]
    for repeats in zip(*rounds, strict=True):
        yield replace(
            min(repeats, key=lambda row: row.theirs_s), ours_s=min(r.ours_s for r in repeats)
        )


def _measure_rows() -> Iterator[Row]:
    bursts = generate_noisy_bursts(BATCH, 8192, seed=1)
    signals = bursts.real.astype(float)
    peer_s, peer = _time_fastest_peer(signals[0])
    residual = partial(chirpmark.vmd_residual, n_modes=4, tol=0)
    work = "VMD residual, each of a batch of 8,192-sample signals"
    yield Row(work, peer, best_s(lambda: residual(signals)) / BATCH, peer_s, 1000)
    ours_s = best_s(lambda: residual(signals, init="uniform")) / BATCH
    yield Row(f"{work}, uniform start", peer, ours_s, peer_s, 1300)
    ours_s = best_s(lambda: residual(bursts)) / BATCH
    yield Row(f"{work}, complex", f"{peer}, on I and on Q", ours_s, 2 * peer_s, 1000)

    short = generate_noisy_bursts(16, 256, seed=2).real.astype(float)
    short_s, short_peer = _time_fastest_peer(short[0])
    yield Row("VMD with modes, 256 samples", short_peer, _time_single_calls(short), short_s, 20)
    yield Row("VMD with modes, 8,192 samples", peer, _time_single_calls(signals[:16]), peer_s, 300)
    long = generate_noisy_bursts(1, 1_000_000, seed=3).real.astype(float)
    against = "fast-vmdpy, scaled from 10 iterations"
    yield Row(
        "VMD with modes, 1,000,000 samples",
        against,
        _time_single_calls(long),
        _extrapolate_peer_time(long[0]),
        300,
    )
    ours_s = _time_single_calls(signals[:4], exact=True)
    yield Row("Exact VMD with modes, 8,192 samples", peer, ours_s, peer_s, 50)


def _time_single_calls(signals: Array, exact: bool = False) -> float:
    calls_s = best_s(lambda: [chirpmark.vmd(x, 4, tol=0, exact=exact) for x in signals])
    return calls_s / len(signals)


def _time_fastest_peer(x: Array) -> tuple[float, str]:
    return min(
        (best_s(partial(decompose, x, *PEER_SETTINGS), budget_s=1.5), name)
        for name, decompose in PEERS.items()
    )


def _extrapolate_peer_time(x: Array) -> float:
    """Extrapolate fast-vmdpy's time linearly. vmdpy would store 64 GB of iteration history."""

    def time_peer(iterations: int) -> float:
        call = partial(fast_vmdpy.VMD, x, *PEER_SETTINGS, max_iterations=iterations)
        return best_s(call, budget_s=3, warm_up=False)

    few, more = 2, 12
    return float(
        np.polyval(np.polyfit([few, more], [time_peer(few), time_peer(more)], 1), ITERATIONS)
    )
