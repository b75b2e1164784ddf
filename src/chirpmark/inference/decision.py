"""The open-set decision: accept, inconclusive or reject."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.types import Batch
from chirpmark.galleries.thresholds import Thresholds
from chirpmark.inference.embedding import ModelOutputs

type Decision = Literal["accept", "inconclusive", "reject"]

UNCALIBRATED_REASON = (
    "the model has no acceptance threshold; calibrate it on its training data with: "
    "chirpmark train bundle=MODEL calibrate=true and the dataset settings that trained it"
)


@dataclass(frozen=True)
class Prediction:
    """The result for one burst.

    `device` and `distance` are None if the burst can't be classified. `reason` explains an
    inconclusive decision, and is None for the others.
    """

    device: str | None = None
    distance: float | None = None
    decision: Decision = "inconclusive"
    reason: str | None = None

    @property
    def known(self) -> bool | None:
        return {"accept": True, "reject": False}.get(self.decision)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `identify`'s output and of `predictions.csv`."""
        names = "device", "distance", "known", "decision", "reason"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class DecisionRule:
    """Turns a model's outputs into predictions.

    `thresholds` is a single rejection threshold for a bundle without calibration.
    """

    devices: list[str]
    thresholds: Thresholds | float

    def predict(self, outputs: ModelOutputs, columns: dict[str, Array]) -> list[Prediction]:
        """Return a prediction for each burst, given the align stage's `columns` for them."""
        predictions = []
        for row, index in enumerate(outputs.scores.argmax(axis=1).tolist()):
            distance = float(f"{outputs.distances[row]:.6g}")
            quality = (columns[name][row].item() for name in ("snr_db", "sir_db", "is_overlapped"))
            decision = self._decide_burst(distance, index, outputs.gallery_indices[row], *quality)
            predictions.append(Prediction(self.devices[index], distance, *decision))
        return predictions

    def iter_chunks(
        self, chunks: Iterable[ModelOutputs], batch: Batch
    ) -> Iterator[tuple[ModelOutputs, list[Prediction]]]:
        """Yield each of the consecutive `chunks` of outputs for `batch`, with its predictions."""
        start = 0
        for outputs in chunks:
            rows = slice(start, start := start + len(outputs.distances))
            yield outputs, self.predict(outputs, batch[rows].columns)

    def _decide_burst(
        self,
        distance: float,
        index: int,
        gallery_index: int,
        snr_db: float,
        sir_db: float,
        is_overlapped: bool,
    ) -> tuple[Decision, str | None]:
        thresholds = self.thresholds
        if not isinstance(thresholds, Thresholds):
            return (
                ("reject", None) if distance > thresholds else ("inconclusive", UNCALIBRATED_REASON)
            )
        if is_overlapped:
            return "inconclusive", "another signal overlaps it"
        low_db, high_db = thresholds.snr_db[[0, -1]]
        if not low_db <= snr_db <= high_db:
            return "inconclusive", (
                f"its SNR, {snr_db:.1f} dB, is outside the calibrated range, "
                f"{low_db:.1f} to {high_db:.1f} dB"
            )
        # Interference that is too weak to count as an overlap still increases the distance.
        levels_db = np.array([snr_db, min(snr_db, sir_db)])
        reject = thresholds.interpolate_curve(thresholds.reject[gallery_index], levels_db).max()
        accept = thresholds.interpolate_curve(thresholds.accept[gallery_index], snr_db)
        if distance > reject:
            return "reject", None
        if not accept:
            return "inconclusive", (
                f"at an SNR of {snr_db:.1f} dB, the model can't separate this device from others"
            )
        if distance > accept:
            return "inconclusive", (
                f"its distance is between the thresholds to accept, {accept:.3g}, "
                f"and to reject, {reject:.3g}"
            )
        if index != gallery_index:
            return "inconclusive", f"the gallery's best match is {self.devices[gallery_index]!r}"
        return "accept", None
