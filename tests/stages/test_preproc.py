import numpy as np
import pytest
from helpers.training import simulate_batch

from chirpmark import ChirpmarkError, corrected
from chirpmark.core.registry import build_component
from chirpmark.core.timing import record_timings
from chirpmark.stages.align import Align

DECOMPOSITIONS = ["vmd", "emd", "ewt", "svmd"]


@pytest.fixture(scope="module")
def aligned():
    return Align().transform(simulate_batch(devices=2, count=2))


def apply_stages(batch, **settings):
    for kind, name in settings.items():
        batch = build_component(kind, name if isinstance(name, dict) else {"name": name}).transform(
            batch
        )
    return batch.data


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_correction_is_timed_as_align_and_steps_compose(aligned, name):
    stage = build_component("preproc", {"name": name, "nm": 2})
    (first_clock, correct), (second_clock, decompose) = stage.split_steps()
    assert (first_clock, second_clock) == ("align", name)
    np.testing.assert_array_equal(correct(aligned).data, corrected(aligned))
    residual = stage.transform(aligned).data
    np.testing.assert_array_equal(decompose(correct(aligned)).data, residual)
    assert residual.dtype == np.complex64
    assert 0 < np.mean(abs(residual) ** 2) < 0.8


def test_mode_selection_reports_its_correction_as_align(aligned):
    stage = build_component("preproc", {"name": "vmd", "nm": "auto"})
    with record_timings() as seconds:
        stage.fit(aligned)
    assert set(seconds) == {"align"}
    assert stage.get_summary()["n_modes"] in (2, 3, 4, 5)


def test_vmd_modes_and_residual_sum_to_corrected_burst(aligned):
    modes, residual = (apply_stages(aligned, preproc=name) for name in ("vmd_modes", "vmd"))
    np.testing.assert_allclose(modes.sum(axis=1) + residual, corrected(aligned), atol=1e-5)


@pytest.mark.parametrize("magnitude", [False, True])
def test_spectrum_matches_numpy(aligned, magnitude):
    actual = apply_stages(aligned, preproc="none", spec={"name": "fft", "magnitude": magnitude})
    expected = np.fft.fft(corrected(aligned), norm="ortho")[:, np.arange(-1024, 1024)]
    np.testing.assert_allclose(actual, abs(expected)[:, None] if magnitude else expected, atol=1e-4)


def test_hilbert_spectrum_of_preamble_spans_the_chirp_bandwidth(aligned):
    image = apply_stages(aligned, preproc="none", spec={"name": "hilbert", "rows": 20})[0]
    # 16 of the 20 rows are in band, and each of the 8 chirps has 16 columns.
    np.testing.assert_array_equal(image.argmax(axis=0), 2 + np.arange(128) % 16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preproc": {"name": "ewt", "nm": 8}}, "preproc.bands"),
        ({"preproc": {"name": "ewt", "nm": "auto", "bands": 5}}, "preproc.bands"),
        ({"preproc": {"name": "emd", "sifts": 0}}, "preproc.sifts"),
        ({"preproc": {"name": "svmd", "alpha": 1}}, "preproc.alpha"),
        ({"preproc": {"name": "svmd", "nm": "many"}}, "preproc.nm"),
        ({"preproc": "vmd_modes", "spec": "stft"}, "spec=hilbert"),
        ({"preproc": "none", "spec": "fft", "selector": "hog_features"}, "spec=stft"),
    ],
)
def test_invalid_settings_raise(aligned, settings, message):
    with pytest.raises(ChirpmarkError, match=message):
        apply_stages(aligned, **settings)
