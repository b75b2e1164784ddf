import time

import numpy as np
import pytest
from helpers.training import simulate_batch

from chirpmark import Batch
from chirpmark.pipeline import cache as cache_module
from chirpmark.pipeline.alignment import validate_bursts
from chirpmark.pipeline.cache import Cache, CacheEntry
from chirpmark.pipeline.preprocessor import BatchSource, Preprocessor, build_stages
from chirpmark.stages import align
from chirpmark.stages import preproc as preproc_stages


def build_preprocessor(preproc, spec="none"):
    names = {"preproc": preproc, "spec": spec, "selector": "none"}
    return Preprocessor(build_stages({kind: {"name": name} for kind, name in names.items()}))


def test_cached_and_in_memory_outputs_are_identical(tmp_path):
    preprocessor = build_preprocessor("none", "stft")
    batch = simulate_batch(devices=2, count=3)
    batch.data[4] = 0
    source, cache = BatchSource("key", len(batch), batch.chunks), Cache(tmp_path)

    expected, rejected_bursts = preprocessor.transform(batch)
    cold = preprocessor.transform_cached(source, cache)
    miss_count = len(cache.misses)
    warm = preprocessor.transform_cached(source, cache)

    assert [burst.source for burst in rejected_bursts] == [batch.columns["source"][4]]
    assert len(expected) == 5 and len(cache.misses) == miss_count > 0
    for entry in cold, warm:
        np.testing.assert_array_equal(entry.batch.data, expected.data)
        assert entry.rejected_bursts == rejected_bursts


@pytest.fixture
def advance_clock(monkeypatch):
    """Replace the clock by one that advances only when the returned function is called."""
    now_s = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now_s[0])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return lambda seconds: now_s.__setitem__(0, now_s[0] + seconds)


@pytest.mark.parametrize("per_burst", [False, True])
@pytest.mark.parametrize(("preproc", "expected"), [("none", {}), ("vmd", {"vmd": 600})])
def test_stage_time_is_only_its_own_computation(
    tmp_path, monkeypatch, advance_clock, preproc, expected, per_burst
):
    def add_cost(owner, name, compute_seconds):
        function = getattr(owner, name)

        def call_with_cost(*arguments, **options):
            advance_clock(compute_seconds(arguments[0]))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, call_with_cost)

    add_cost(align, "estimate_alignment", len)
    add_cost(align, "apply_alignment", lambda bursts: 10 * len(bursts))
    add_cost(preproc_stages, "vmd_residual", lambda bursts: 100 * len(bursts))
    add_cost(cache_module, "drop_rejected", lambda chunk: 1e6)  # It precedes each write.
    batch = simulate_batch(devices=2, count=3, sf=5)

    def iter_slowly():
        for chunk in batch[:4], batch[4:]:
            advance_clock(1e6)
            yield chunk

    entry = build_preprocessor(preproc).transform_cached(
        BatchSource("key", len(batch), iter_slowly), Cache(tmp_path), per_burst=per_burst
    )
    assert entry.seconds == {"align": 66} | expected


def test_alignment_is_reused_only_for_unchanged_samples(tmp_path, monkeypatch, advance_clock):
    estimate_alignment, counts = align.estimate_alignment, []

    def count_estimates(bursts, *arguments, **options):
        counts.append(len(bursts))
        advance_clock(len(bursts))
        return estimate_alignment(bursts, *arguments, **options)

    monkeypatch.setattr(align, "estimate_alignment", count_estimates)
    preprocessor, cache = build_preprocessor("none"), Cache(tmp_path)
    batch = simulate_batch(devices=2, count=5, sf=5)
    entry, _ = validate_bursts(
        CacheEntry("raw", batch, {}, []), np.arange(10), preprocessor.stages["align"], cache
    )
    shifted = entry.batch.with_data(np.roll(batch.data, 3, axis=1))

    for key, bursts, is_recomputed in ("same", entry.batch, False), ("shifted", shifted, True):
        expected = Batch.join(
            [preprocessor.transform(batch.with_data(bursts.data)[[row]])[0] for row in range(10)]
        )
        counts.clear()
        output = preprocessor.transform_cached(
            BatchSource(key, 10, bursts.chunks), cache, per_burst=True
        )

        assert (sum(counts) >= 10) == is_recomputed and output.seconds == {"align": 10}
        np.testing.assert_array_equal(output.batch.data, expected.data)
        for name, values in expected.columns.items():
            np.testing.assert_array_equal(output.batch.columns[name], values)


def test_automatic_mode_count_is_refitted_when_a_later_stage_changes(tmp_path):
    batch = simulate_batch(devices=2, count=6, sf=5)
    batch = batch.with_columns(train=np.full(12, True), copy=np.zeros(12, int))
    cache = Cache(tmp_path)
    for window_size in 64, 128, 64:
        settings = {"preproc": {"name": "vmd", "nm": "auto"}, "selector": {"name": "none"}}
        stages = build_stages(settings | {"spec": {"name": "stft", "ws": window_size}})
        Preprocessor(stages).transform_cached(BatchSource("key", 12, batch.chunks), cache, fit=True)
    assert cache.misses.count("fit_vmd") == 2
