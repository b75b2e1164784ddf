"""Tile selection: keep the spectrogram tiles that best discriminate the devices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array, group_rows_by_label
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.progress import track_progress
from chirpmark.core.registry import register
from chirpmark.core.threads import parallel_map
from chirpmark.core.timing import time_stage
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_int
from chirpmark.dsp.texture import TILE_COUNT, TILE_GRID, split_tiles, tile_features
from chirpmark.stages.base import Stage, get_original_bursts

register("selector", "none")(Stage)

_NOT_IMAGES_MESSAGE = "selector requires uint8 images. Set spec=stft or selector=none."


@dataclass
class TileSelector(Stage):
    """Base class of tile selectors. A subclass implements `features`.

    `fit` scores each of an image's 32 tiles by the cross-validated accuracy of a decision tree on
    that tile's features. `transform` assembles the best tiles into a mosaic.

    Parameters
    ----------
    keep : int, default=8
        Number of tiles in the mosaic, 1 to 32.
    max_splits : int, default=12
        Maximum number of splits in each tree.
    folds : int, default=3
        Number of cross-validation folds. Each is a contiguous block of each device's bursts.
    """

    clock = "selection"

    keep: int = 8
    max_splits: int = 12
    folds: int = 3

    def __post_init__(self) -> None:
        require_int("selector.keep", self.keep, 1, TILE_COUNT)
        require_int("selector.max_splits", self.max_splits, 1, 10_000)
        require_int("selector.folds", self.folds, 2, 20)

    def check_radio(self, radio: Radio) -> None:
        raise ChirpmarkError(_NOT_IMAGES_MESSAGE)

    def features(self, images: Array) -> Array:
        """Map uint8 (image, row, column) to (image, tile, feature), tiles in row-major order."""
        raise NotImplementedError

    def get_summary(self) -> dict[str, Any]:
        return {
            "tile_accuracy": self.state["accuracy"].reshape(TILE_GRID).tolist(),
            "tiles": self.state["tiles"].tolist(),
        }

    def fit(self, train: Batch) -> None:
        _require_images(train)
        # On noisy copies, every tile's tree would score near chance.
        train = get_original_bursts(train)
        # Import and compilation time is excluded from the stage's time.
        with time_stage(None):
            from sklearn.tree import DecisionTreeClassifier

            self.features(np.array(train.data[:1]))
        with time_stage("features"):
            chunks = parallel_map(lambda chunk: self.features(chunk.data), train.chunks())
            features = np.concatenate(list(chunks), dtype=np.float32)
        _, labels = np.unique(train.columns["label"], return_inverse=True)
        folds = _assign_folds(labels, train.columns["source"], self.folds)

        def score_tile(tile: int) -> float:
            tree = DecisionTreeClassifier(max_leaf_nodes=self.max_splits + 1, random_state=0)
            x, correct_count = features[:, tile], 0
            for is_test in (folds == fold for fold in np.unique(folds)):
                tree.fit(x[~is_test], labels[~is_test])
                correct_count += np.sum(tree.predict(x[is_test]) == labels[is_test])
            return correct_count / len(labels)

        scores = np.empty(TILE_COUNT)
        with track_progress("selection", TILE_COUNT, "tile") as advance:
            for tile, score in enumerate(parallel_map(score_tile, range(TILE_COUNT))):
                scores[tile] = score
                advance(1)
        best_tiles = np.argsort(-scores, kind="stable")[: self.keep]
        self.state = {"accuracy": scores, "tiles": np.sort(best_tiles)}

    def transform(self, batch: Batch) -> Batch:
        tiles = split_tiles(batch.data)[:, *np.divmod(self.state["tiles"], TILE_GRID[1])]
        count, keep, height, width = tiles.shape
        # The most nearly square factorization of `keep`: 2 by 4 for 8 tiles.
        rows = max(n for n in range(1, TILE_GRID[0] + 1) if keep % n == 0 and n * n <= keep)
        mosaic = tiles.reshape(count, rows, -1, height, width).swapaxes(2, 3)
        return batch.with_data(mosaic.reshape(count, rows * height, -1))


@register("selector", "lbp")
@dataclass
class LbpSelector(TileSelector):
    """The paper's features: 59 uniform local binary patterns and the entropy."""

    def features(self, images: Array) -> Array:
        return tile_features(images)


@register("selector", "hog")
@dataclass
class HogSelector(TileSelector):
    """Histograms of oriented gradients: 4 vertical cells per tile, 9 orientations per cell."""

    def features(self, images: Array) -> Array:
        from skimage.feature import hog

        height, width = split_tiles(images).shape[-2:]
        if height < 4:
            raise ChirpmarkError(
                f"HOG requires 16 rows (spec.ws or spec.rows); got {images.shape[1]}."
            )
        # The cells nest in the tiles, so one call per image replaces one call per tile.
        cell = height // 4, width
        cropped = split_tiles(images)[:, :, :, : 4 * cell[0]].swapaxes(2, 3)
        cropped = cropped.reshape(len(images), -1, TILE_GRID[1] * width)
        cells = [hog(image, 9, cell, (1, 1), feature_vector=False) for image in cropped]
        by_tile = np.reshape(cells, (len(images), TILE_GRID[0], 4, TILE_GRID[1], 9)).swapaxes(2, 3)
        return by_tile.reshape(len(images), TILE_COUNT, -1)


@register("selector", "hog_features")
@dataclass
class HogFeatures(Stage):
    """The `HogSelector` features of all tiles, in place of pixels: 1,152 values per image."""

    clock = "features"

    def check_radio(self, radio: Radio) -> None:
        raise ChirpmarkError(_NOT_IMAGES_MESSAGE)

    def transform(self, batch: Batch) -> Batch:
        _require_images(batch)
        features = HogSelector().features(batch.data)
        return batch.with_data(features.reshape(len(batch), -1).astype(np.float32))


def _require_images(batch: Batch) -> None:
    if batch.data.ndim != 3 or batch.data.dtype != np.uint8:
        raise ChirpmarkError(_NOT_IMAGES_MESSAGE)


def _assign_folds(labels: Array, sources: Array, fold_count: int) -> Array:
    """Return each burst's fold: a contiguous block per device. Augmented copies share a fold."""
    _, first_rows, source_indices = np.unique(sources, return_index=True, return_inverse=True)
    fold = np.empty(len(labels), int)
    for rows in group_rows_by_label(labels).values():
        distinct, rank = np.unique(first_rows[source_indices[rows]], return_inverse=True)
        fold[rows] = rank * fold_count // len(distinct)
    return fold
