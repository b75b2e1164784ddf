"""The k-nearest-neighbor gallery of Shen, Zhang, Marshall and Cavallaro (2022)."""

from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.registry import register
from chirpmark.core.validation import require_int
from chirpmark.galleries.base import Gallery, Match, load_embeddings


@register("gallery", "neighbours")
@dataclass
class NeighborGallery(Gallery):
    """A k-NN vote over stored embeddings. The distance is the mean distance to the neighbors.

    A score is a device's votes over the most that it could get, so that a device enrolled from
    fewer than k packets can still win.

    Parameters
    ----------
    packets : int, default=100
        Embeddings stored for each device.
    neighbours : int, default=15
        The number of neighbors, k.
    """

    packets: int = 100
    neighbours: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("gallery.packets", self.packets, 1, 10_000)
        require_int("gallery.neighbours", self.neighbours, 1, 10_000)

    def compute_probabilities(self, scores: Array) -> Array:
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))

    def _fit_state(self, embeddings: Array, device_rows: list[Array]) -> dict[str, Array]:
        kept_rows = [subsample_evenly(rows, self.packets) for rows in device_rows]
        classes = np.repeat(np.arange(len(kept_rows)), [len(rows) for rows in kept_rows])
        return _build_state(load_embeddings(embeddings, np.concatenate(kept_rows)), classes)

    def _enroll_device(self, embeddings: Array, index: int) -> dict[str, Array]:
        points, classes = self.state["points"], self.state["owners"]
        old_rows = np.flatnonzero(classes == index)
        # New packets replace at most half of the stored ones.
        capacity = self.packets - min(len(old_rows), self.packets // 2)
        added = load_embeddings(embeddings, subsample_evenly(np.arange(len(embeddings)), capacity))
        old_rows = subsample_evenly(old_rows, self.packets - len(added))
        kept_rows = np.append(np.flatnonzero(classes != index), old_rows)
        classes = np.append(classes[kept_rows], [index] * len(added))
        return _build_state(np.vstack([points[kept_rows], added]), classes)

    def _select_state(self, indices: Array) -> dict[str, Array]:
        is_kept = np.isin(self.state["owners"], indices)
        classes = np.searchsorted(indices, self.state["owners"][is_kept])
        return _build_state(self.state["points"][is_kept], classes)

    def _match_chunk(self, embeddings: Array) -> Match:
        points, classes = self.state["points"], self.state["owners"]
        k = min(self.neighbours, len(points))
        ranking = self.state["squares"] - 2 * (embeddings @ points.T)
        nearest = np.argpartition(ranking, k - 1, axis=1)[:, :k]
        # `ranking` loses the distance between close points to float32 cancellation.
        norms = np.column_stack([np.linalg.norm(embeddings - points[i], axis=1) for i in nearest.T])
        votes = classes[np.take_along_axis(nearest, np.argsort(norms, axis=1), axis=1)]
        max_votes = np.minimum(np.bincount(classes), k)
        rows = np.arange(len(embeddings))
        scores = np.zeros((len(rows), len(max_votes)))
        np.add.at(scores, (rows[:, None], votes), 1.0)
        scores /= max_votes
        scores[rows, votes[:, 0]] += 0.5 / k**2  # The nearest neighbor breaks a tie.
        count = max_votes[scores.argmax(axis=1)]
        return scores, np.sort(norms, axis=1).cumsum(axis=1, dtype=float)[rows, count - 1] / count


def _build_state(points: Array, classes: Array) -> dict[str, Array]:
    return {"points": points, "owners": classes, "squares": np.einsum("ij,ij->i", points, points)}
