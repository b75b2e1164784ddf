"""The stage loop: align, preproc, spec and selector, in memory or through the cache."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from chirpmark.core.hashing import compute_digest
from chirpmark.core.progress import track_progress
from chirpmark.core.registry import build_component
from chirpmark.core.threads import get_thread_count, parallel_map
from chirpmark.core.timing import record_timings, time_stage
from chirpmark.core.types import Batch
from chirpmark.pipeline import alignment
from chirpmark.pipeline.cache import Arrays, Cache, CacheEntry, TimedBatch
from chirpmark.pipeline.component_digest import compute_component_digest
from chirpmark.pipeline.rejection import RejectedBurst, drop_rejected
from chirpmark.stages.base import Stage, Step

STAGE_KINDS = ("align", "preproc", "spec", "selector")

type Stages = dict[str, Stage]


@dataclass(frozen=True)
class BatchSource:
    """`count` bursts that are read lazily, in chunks. `key` is a digest of their content."""

    key: str
    count: int
    iter_chunks: Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class Preprocessor:
    """Transforms bursts into model inputs, for training, testing and inference alike.

    Parameters
    ----------
    stages : dict of str to Stage
        The stages by kind, in order of application.
    """

    stages: Stages

    def transform(self, batch: Batch) -> tuple[Batch, list[RejectedBurst]]:
        """Transform a batch in memory.

        Returns
        -------
        Batch
            The last stage's output, without the rejected bursts. It may be empty.
        list of RejectedBurst
        """
        rejected_bursts = []
        for stage in self.stages.values():
            if len(batch):
                batch, records = drop_rejected(stage.transform(batch))
                rejected_bursts += records
        return batch, rejected_bursts

    def transform_cached(
        self,
        source: BatchSource,
        cache: Cache,
        *,
        fit: bool = False,
        per_burst: bool = False,
        validate: Callable[[CacheEntry], None] = lambda entry: None,
    ) -> CacheEntry:
        """Transform a data set chunk by chunk, and cache every stage's output.

        Parameters
        ----------
        source : BatchSource
        cache : Cache
        fit : bool, default=False
            First fit each stage on the leading rows, whose `train` column is true.
        per_burst : bool, default=False
            Transform one burst at a time, so that the result is bit-identical to `identify`'s.
        validate : callable, optional
            Called with each stage's output, so that it can raise before the next stage runs.

        Returns
        -------
        CacheEntry
            The last stage's output, with the seconds and rejected bursts of all stages.
        """
        seconds: Counter[str] = Counter()
        rejected_bursts: list[RejectedBurst] = []
        # The first stage, align, always transforms and is never fitted.
        entry: CacheEntry
        for index, (kind, stage) in enumerate(self.stages.items()):
            if not stage.has_transform:
                continue
            name = stage.settings["name"] if stage.settings["name"] != "none" else kind
            key = compute_digest(source.key, _compute_stage_digest(stage), per_burst)
            if fit and stage.requires_fit:
                downstream = [*self.stages.values()][index + 1 :] if stage.uses_downstream else []
                fit_key = compute_digest(key, [*map(_compute_stage_digest, downstream)])
                fit_stage = partial(_fit_stage, stage, entry.batch, downstream)  # noqa: F821
                stage.state, fit_seconds = cache.get_arrays(f"fit_{name}", fit_key, fit_stage)
                seconds.update(fit_seconds)
            output = cache.get_bursts(
                f"test_{name}" if per_burst else name,
                compute_digest(key, stage.state),
                partial(_transform_chunks, kind, stage, source, per_burst),
            )
            seconds.update(output.seconds)
            rejected_bursts += output.rejected_bursts
            entry = CacheEntry(output.key, output.batch, dict(seconds), rejected_bursts)
            validate(entry)
            source = BatchSource(entry.key, len(entry.batch), entry.batch.chunks)
        return entry


def build_stages(settings: Mapping[str, Any]) -> Stages:
    """Build the stage of each kind from its settings. `align` defaults to `ideal`."""
    settings = {"align": {"name": "ideal"}, **settings}
    return {kind: build_component(kind, settings[kind]) for kind in STAGE_KINDS}


def get_training_rows(batch: Batch) -> Batch:
    """Return a view of the leading rows, whose `train` column is true."""
    return batch[: int(batch.columns["train"].sum())]


def _compute_stage_digest(stage: Stage) -> str:
    return compute_digest(stage.settings, compute_component_digest(type(stage), Preprocessor))


def _fit_stage(stage: Stage, batch: Batch, downstream: list[Stage]) -> Arrays:
    with time_stage(stage.clock):
        stage.fit_in_pipeline(get_training_rows(batch), downstream)
    return {name: np.asarray(value) for name, value in stage.state.items()}


def _transform_chunks(
    kind: str, stage: Stage, source: BatchSource, per_burst: bool
) -> Iterator[TimedBatch]:
    """Time only the stage's steps, in each worker: reading, hashing and writing are excluded."""
    steps, chunks = stage.split_steps(), iter(source.iter_chunks())
    first_chunk = next(chunks)
    worker_count = min(get_thread_count(), math.ceil(source.count / len(first_chunk)))

    def transform_chunk(chunk: Batch) -> TimedBatch:
        if kind == "align" and alignment.is_aligned(stage, chunk):
            seconds = {stage.clock or kind: float(chunk.columns[alignment.SECONDS_COLUMN].sum())}
        else:
            # An empty context keeps the caller's active clock out of these timings.
            chunk, seconds = Context().run(_run_steps, steps, chunk, per_burst)
        elapsed = {clock: value / worker_count for clock, value in seconds.items()}
        return TimedBatch(chunk.data, chunk.radio, chunk.columns, elapsed)

    # A warm-up call excludes JIT compilation from the stage's time.
    Context().run(_run_steps, steps, first_chunk[:2], per_burst)
    with track_progress(stage.clock or "preprocessing", source.count) as advance:
        for chunk in parallel_map(transform_chunk, chain([first_chunk], chunks)):
            yield chunk
            advance(len(chunk))


def _run_steps(steps: list[Step], chunk: Batch, per_burst: bool) -> tuple[Batch, dict[str, float]]:
    parts = [chunk[row : row + 1] for row in range(len(chunk))] if per_burst else [chunk]
    with record_timings() as seconds:
        for clock, step in steps:
            with time_stage(clock):
                parts = [step(part) for part in parts]
    return Batch.join(parts) if per_burst else parts[0], seconds
