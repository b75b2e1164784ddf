"""Running a model in inference mode, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array, compute_chunk_size, split_chunks
from chirpmark.galleries.base import Gallery
from chirpmark.models.closed_form import to_real_array
from chirpmark.models.interface import AnyModel


@dataclass(frozen=True)
class ModelOutputs:
    """The outputs of a model and its gallery for a chunk of bursts.

    Attributes
    ----------
    embeddings : float32, shape (burst, dimension)
    scores : shape (burst, device)
        From the head or the gallery, whichever classifies. They may be summed over packets.
    gallery_indices : shape (burst,)
        The device that the gallery scores highest.
    distances : shape (burst,)
    """

    embeddings: Array
    scores: Array
    gallery_indices: Array
    distances: Array


def iter_embeddings(model: AnyModel, inputs: Array) -> Iterator[tuple[Array, Array | None]]:
    """Yield each chunk's embeddings, and its log-probabilities if the model has a head."""
    return map(model.predict_arrays, _split_inputs(inputs))


def iter_features(model: AnyModel, gallery: Gallery, inputs: Array) -> Iterator[Array]:
    """Yield each chunk's (burst, dimension) features, as `gallery` takes them."""
    if gallery.features == "inputs":
        return map(_flatten_inputs, _split_inputs(inputs))
    return (embeddings for embeddings, _ in iter_embeddings(model, inputs))


def iter_outputs(
    model: AnyModel, gallery: Gallery, inputs: Array, *, use_head: bool, exact: bool = False
) -> Iterator[ModelOutputs]:
    """Yield each chunk's outputs.

    With `exact`, a distance is what the burst gives on its own: whatever precedes it in single
    precision, where rounding depends on the batch, runs one burst at a time.
    """
    uses_inputs = gallery.features == "inputs"
    per_burst = exact and not gallery.is_batch_invariant
    for chunk in (
        split_chunks(inputs, 1) if per_burst and not uses_inputs else _split_inputs(inputs)
    ):
        embeddings, head_scores = model.predict_arrays(chunk)
        features = _flatten_inputs(chunk) if uses_inputs else embeddings
        matches = map(
            gallery.match_embeddings, split_chunks(features, 1 if per_burst else len(chunk))
        )
        gallery_scores, distances = map(np.concatenate, zip(*matches, strict=True))
        scores = head_scores if use_head and head_scores is not None else gallery_scores
        yield ModelOutputs(embeddings, scores, gallery_scores.argmax(axis=1), distances)


def _split_inputs(inputs: Array) -> list[Array]:
    return split_chunks(inputs, min(32, compute_chunk_size(4 * inputs[:1].size)))


def _flatten_inputs(inputs: Array) -> Array:
    return to_real_array(inputs).reshape(len(inputs), -1)
