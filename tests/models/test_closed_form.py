import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save
from scipy.special import log_softmax
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from chirpmark import ChirpmarkError
from chirpmark.core.registry import build_component
from chirpmark.models.interface import restore_model


def fit_and_restore(settings, n_classes):
    """Return a model restored from its stored arrays, its training set, and test inputs."""
    rng = np.random.default_rng(0)
    labels = np.arange(180) % n_classes
    x = rng.normal(size=(180, 6)) + rng.normal(size=(n_classes, 6))[labels]
    x = (x * [1e-6, 1e-3, 1, 1e3, 1, 0] + [0, 0, 0, 0, 50, 7]).astype(np.float32)
    model = build_component("model", settings, input_shape=(6,), n_classes=n_classes)
    model.fit_arrays(x[:120], labels[:120])
    restored = restore_model(model.settings, (6,), n_classes, load(save(model.get_arrays())))
    return restored, (x[:120], labels[:120]), x[120:]


@pytest.mark.parametrize("n_classes", [2, 5])
def test_linear_svm_matches_scikit_learn(n_classes):
    model, train, test = fit_and_restore({"name": "linear_svm", "c": 0.3}, n_classes)
    reference = make_pipeline(StandardScaler(), LinearSVC(C=0.3)).fit(*train)
    margins = reference.decision_function(test)
    logits = margins if n_classes > 2 else np.outer(margins, [0, 1])
    embeddings, scores = model.predict_arrays(test)
    np.testing.assert_allclose(embeddings, reference[0].transform(test), atol=1e-4)
    np.testing.assert_allclose(scores, log_softmax(logits, axis=1), atol=1e-3)


@pytest.mark.parametrize(("k", "n_classes"), [(1, 2), (4, 3), (9, 5)])
def test_knn_matches_scikit_learn(k, n_classes):
    model, train, test = fit_and_restore({"name": "knn", "k": k}, n_classes)
    reference = make_pipeline(StandardScaler(), KNeighborsClassifier(k)).fit(*train)
    scores = model.predict_arrays(test)[1]
    smoothed = (k * reference.predict_proba(test) + 0.1) / (k + 0.1 * n_classes)
    np.testing.assert_allclose(np.exp(scores), smoothed)
    np.testing.assert_array_equal(scores.argmax(axis=1), reference.predict(test))


def test_knn_with_fewer_points_than_k_uses_all():
    model, _, test = fit_and_restore({"name": "knn", "k": 500}, 3)
    np.testing.assert_allclose(np.exp(model.predict_arrays(test)[1]), 1 / 3)


def test_identity_flattens_real_then_imaginary_parts():
    model = restore_model({"name": "identity"}, (2, 2), 3, {})
    embeddings, scores = model.predict_arrays(np.array([[1 + 3j, 2 + 4j]]))
    assert embeddings.tolist() == [[1, 2, 3, 4]]
    assert embeddings.dtype == np.float32 and scores is None


@pytest.mark.parametrize(("name", "key"), [("knn", "k"), ("linear_svm", "c")])
def test_invalid_setting_raises(name, key):
    with pytest.raises(ChirpmarkError, match=f"model.{key}"):
        build_component("model", {"name": name, key: 0}, input_shape=(6,), n_classes=2)


def test_restoring_imports_neither_torch_nor_scikit_learn():
    script = (
        "import sys; from chirpmark.models.interface import restore_model\n"
        "for name in 'identity', 'linear_svm', 'knn': restore_model({'name': name}, (2,), 2, {})\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
