"""Tile features against scikit-image, on one thread."""

from collections.abc import Iterator

from harness import Row, best_s, one_thread
from stock import compute_stock_patterns, compute_stock_tile_features, generate_noisy_bursts

import chirpmark
from chirpmark.dsp.spectrogram import compute_gray_spectrogram


def iter_rows() -> Iterator[Row]:
    images = compute_gray_spectrogram(
        chirpmark.vmd_residual(generate_noisy_bursts(128, 8192, seed=4), 4), 256
    )
    subset = images[:16]
    with one_thread():
        ours_s = best_s(lambda: chirpmark.tile_features(images)) / len(images)
        theirs_s = best_s(lambda: compute_stock_tile_features(subset)) / len(subset)
        patterns_s = best_s(lambda: compute_stock_patterns(subset)) / len(subset)
    work = "Tile features, each of a batch of 256 by 64 images"
    yield Row(work, "scikit-image", ours_s, theirs_s, 200)
    yield Row(work, "scikit-image's patterns alone, with no counts or entropy", ours_s, patterns_s)
