"""Reading and preprocessing the bursts that a bundle is given."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_row_digests
from chirpmark.core.types import Batch, Radio
from chirpmark.dsp.near_duplicates import compute_signatures
from chirpmark.dsp.resampling import get_radio_mismatch, resample_batch
from chirpmark.extraction.inputs import InputChunk, read_inputs
from chirpmark.extraction.metadata import PacketMetadata
from chirpmark.io.read_options import ExtractionSettings, ReadOptions
from chirpmark.pipeline.preprocessor import Preprocessor

type AnyPath = str | os.PathLike[str]
type BurstInput = Array | Batch | AnyPath | Sequence[AnyPath] | Sequence[Array]


@dataclass(frozen=True)
class PreparedBurst:
    """A burst after the stages, or its `rejection_reason`.

    `inputs` is empty or None if rejected, and otherwise one row, with `digest` and `signature`
    columns.
    """

    metadata: PacketMetadata
    source: str | None = None
    inputs: Batch | None = None
    rejection_reason: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON fields of `identify` and `enroll`."""
        columns = self.inputs.columns if self.inputs else {}
        fields = {k: round(float(columns[k][0]), 1) for k in ("snr_db", "cfo_hz") if k in columns}
        texts = {"source": self.source, "reason": self.rejection_reason}
        return fields | self.metadata.to_dict() | {k: text for k, text in texts.items() if text}


def iter_prepared_bursts(
    chunks: Iterable[InputChunk], preprocessor: Preprocessor, radio: Radio
) -> Iterator[PreparedBurst]:
    """Preprocess one burst at a time, since rounding depends on the batch."""
    for chunk in chunks:
        reason = chunk.reason or (chunk.batch and get_radio_mismatch(chunk.batch.radio, radio))
        for row, metadata in enumerate(chunk.metadata):
            if reason or chunk.batch is None:
                yield PreparedBurst(metadata, rejection_reason=str(reason))
                continue
            burst = chunk.batch[row : row + 1]
            burst = burst.with_columns(
                digest=compute_row_digests(burst.data), signature=compute_signatures(burst.data)
            )
            source = str(burst.columns.get("source", [""])[0])
            inputs, rejected = preprocessor.transform(resample_batch(burst, radio))
            if "overlapped" in metadata.flags:
                inputs = inputs.with_columns(is_overlapped=np.ones(len(inputs), bool))
            yield PreparedBurst(metadata, source, inputs, rejected[0].reason if rejected else None)


def read_chunks(
    bursts: BurstInput, options: ReadOptions, radio: Radio, trained: ExtractionSettings
) -> Iterator[InputChunk]:
    """Read paths lazily, or split an array or a batch, for a model of `radio`."""
    if isinstance(bursts, str | os.PathLike):
        bursts = [bursts]
    if isinstance(bursts, list | tuple) and all(isinstance(b, str | os.PathLike) for b in bursts):
        return read_inputs([*map(str, bursts)], options, radio, trained)
    batch = bursts if isinstance(bursts, Batch) else Batch(np.atleast_2d(np.asarray(bursts)), radio)
    data, radio = batch.data, batch.radio
    if data.shape[1:] != (radio.burst_samples,) or not np.iscomplexobj(data):
        raise ChirpmarkError(
            f"Expected complex bursts of {radio.burst_samples} samples ({radio}, sample_rate_hz="
            f"{radio.sample_rate_hz:.12g}); got {data.dtype} {data.shape}. "
            "To search a whole recording, pass its path."
        )
    chunks = (chunk.with_data(np.asarray(chunk.data, np.complex64)) for chunk in batch.chunks())
    return (InputChunk([PacketMetadata()] * len(chunk), chunk) for chunk in chunks)


def join_inputs(bursts: list[PreparedBurst]) -> Batch:
    """Join the model inputs, with the columns that bursts from every kind of source have."""
    names = "digest", "signature", "snr_db", "sir_db", "is_overlapped", "cfo_hz"
    rows = [burst.inputs for burst in bursts if burst.inputs]
    return Batch.join(
        [Batch(row.data, row.radio, {k: row.columns[k] for k in names}) for row in rows]
    )
