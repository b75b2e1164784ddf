import re

import numpy as np
import pytest
from helpers.training import ROOT, simulate_batch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from chirpmark import ChirpmarkError, corrected
from chirpmark.pipeline.preprocessor import build_stages
from chirpmark.stages.align import Align
from chirpmark.transformers import (
    ModeResidualTransformer,
    SpectrogramTransformer,
    TileSelectorTransformer,
)


@pytest.fixture(scope="module")
def aligned():
    return Align().transform(simulate_batch(devices=3, count=12))


@pytest.mark.parametrize("method", ["vmd", "ewt"])
def test_pipeline_output_equals_stage_output(aligned, method):
    settings = {"preproc": {"name": method}, "selector": {"name": "lbp"}}
    settings["spec"] = {"name": "stft", "scale": "absolute"}
    batch = aligned
    for stage in list(build_stages(settings).values())[1:]:
        if stage.requires_fit:
            stage.fit(batch)
        batch = stage.transform(batch)
    pipeline = make_pipeline(
        ModeResidualTransformer(method),
        SpectrogramTransformer(),
        TileSelectorTransformer(flatten=False),
    )
    actual = clone(pipeline).fit_transform(corrected(aligned), aligned.columns["label"])
    np.testing.assert_array_equal(actual, batch.data)


def test_grid_search_identifies_simulated_devices(aligned):
    steps = ModeResidualTransformer(), SpectrogramTransformer(flatten=True), RidgeClassifier()
    search = GridSearchCV(make_pipeline(*steps), {"moderesidualtransformer__n_modes": [2, 4]}, cv=2)
    search.fit(corrected(aligned), aligned.columns["label"])
    assert search.best_score_ > 0.9


def test_selector_keeps_the_only_informative_tile():
    labels = np.arange(40) % 2
    images = np.random.default_rng(0).integers(0, 256, (40, 32, 64), np.uint8)
    images[labels == 1, 8:16, 24:32] //= 64
    selector = TileSelectorTransformer(keep=1)
    with pytest.raises(NotFittedError):
        selector.transform(images)
    actual = selector.fit_transform(images, labels)
    assert selector.tiles_.tolist() == [11]
    np.testing.assert_array_equal(actual, images[:, 8:16, 24:32].reshape(40, -1))
    with pytest.raises(ChirpmarkError, match=r"\(32, 64\)"):
        selector.transform(images[:, :16])
    with pytest.raises(ChirpmarkError, match=r"^y "):
        selector.fit(images, labels[:-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "phase"}, "method"),
        ({"n_modes": "auto"}, "n_modes"),
        ({"options": {"a": 1}}, "'a'"),
    ],
)
def test_invalid_parameters_raise(arguments, message):
    with pytest.raises(ChirpmarkError, match=message):
        ModeResidualTransformer(**arguments).fit_transform(np.ones((2, 64)))


def test_documented_examples_run():
    namespace = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL
    ):
        exec(code, namespace)
    np.testing.assert_allclose(namespace["result"].frequencies, [0.239, 0.032], atol=1e-3)
    assert namespace["accuracy"] == 1
