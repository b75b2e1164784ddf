import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers.training import ROOT, read_csv_rows, simulate_batch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from chirpmark import Batch, ChirpmarkError, load_model

_FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def bundle(trained):
    return load_model(trained / "model")


@pytest.mark.slow
def test_identify_repeats_the_runs_predictions(trained, bundle):
    batch = simulate_batch()
    predictions = bundle.identify(batch.data[np.arange(120) % 40 >= 32])
    keys = "device", "distance", "decision"
    expected = [[row[key] for key in keys] for row in read_csv_rows(trained / "predictions.csv")]
    assert [[str(prediction[key]) for key in keys] for prediction in predictions] == expected


@pytest.mark.slow
def test_unclassifiable_bursts_get_a_reason_and_no_device(bundle):
    bursts = simulate_batch(count=2).data[:4]
    bursts[1], bursts[2] = np.nan, 0
    predictions = bundle.identify(bursts)
    assert [prediction["device"] is None for prediction in predictions] == [
        False,
        True,
        True,
        False,
    ]
    assert all(
        prediction["reason"] and prediction["known"] is None for prediction in predictions[1:3]
    )

    wider = Batch(bursts[:1], replace(bundle.radio, bandwidth_hz=250e3, sample_rate_hz=2e6))
    (prediction,) = bundle.identify(wider)
    assert prediction["device"] is None and "250 kHz" in prediction["reason"]
    with pytest.raises(ChirpmarkError, match="8192 samples"):
        bundle.identify(bursts[:, :100])


@pytest.mark.slow
def test_bursts_at_another_sample_rate_are_resampled(bundle):
    batch = simulate_batch(count=4)
    faster = Batch(resample_poly(batch.data, 2, 1, axis=1), bundle.radio.at_samples_per_chip(16))
    labels = [[prediction["device"] for prediction in bundle.identify(b)] for b in (batch, faster)]
    assert np.mean(np.equal(*labels)) > 0.9


@pytest.mark.slow
def test_embeddings_and_probabilities_have_a_row_for_each_burst(bundle, phase_bundle):
    bursts = simulate_batch(count=2, snr_db=60).data
    bursts[1] = 0
    for model in bundle, phase_bundle, bundle.remove_devices("sim03"):
        embeddings, probabilities = model.embed(bursts), model.predict_proba(bursts)
        assert np.isnan(embeddings[1]).all() and np.isnan(probabilities[1]).all()
        np.testing.assert_allclose(model.embed(bursts[2]), embeddings[2:3], rtol=1e-3, atol=1e-3)
        valid = np.delete(probabilities, 1, axis=0)
        np.testing.assert_allclose(valid.sum(axis=1), 1)
        expected = [p["device"] for p in model.identify(bursts) if p["device"]]
        assert [model.devices[index] for index in valid.argmax(axis=1)] == expected


@pytest.mark.slow
def test_enroll_returns_a_new_bundle_that_classifies_the_device(bundle, tmp_path):
    bursts = simulate_batch(devices=["sim04"]).data
    bundle.enroll(bursts[:20], "added").save(tmp_path / "new")
    labels = [
        prediction["device"] for prediction in load_model(tmp_path / "new").identify(bursts[20:])
    ]

    assert labels.count("added") >= 16 and "added" not in bundle.devices
    with pytest.raises(ChirpmarkError, match="exists"):
        bundle.save(tmp_path / "new")


@pytest.mark.parametrize("name", ["default", "phase"])
def test_format_2_bundles_give_their_stored_predictions(name):
    expected = json.loads((_FIXTURES / "bundle-v2-predictions.json").read_text())[name]
    bundle = load_model(_FIXTURES / f"bundle-v2-{name}")
    actual = bundle.identify(_FIXTURES / "bundle-v1-bursts.npy")
    for row, expected_row in zip(actual, expected, strict=True):
        assert row["distance"] == pytest.approx(expected_row.pop("distance"), rel=0.02)
        assert expected_row.items() <= row.items()
    fresh = simulate_batch(devices=2, count=80, path="another_day", snr_db=48)[
        np.r_[60:70, 140:150]
    ]
    assert np.mean([row["known"] is True for row in bundle.identify(fresh)]) > 0.4


@pytest.mark.parametrize("name", ["paper", "phase"])
def test_format_1_bundles_give_their_stored_predictions(name):
    expected = json.loads((_FIXTURES / "bundle-v1-verdicts.json").read_text())[name]
    predictions = load_model(_FIXTURES / f"bundle-v1-{name}").identify(
        _FIXTURES / "bundle-v1-bursts.npy"
    )
    assert [prediction["device"] for prediction in predictions] == [
        row["device"] for row in expected
    ]
    distances = [prediction["distance"] for prediction in predictions]
    assert distances == pytest.approx([row["distance"] for row in expected], rel=0.02)


@given(data=st.data())
def test_a_corrupt_bundle_raises_with_its_path(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("bundle") / "copy"
    shutil.copytree(_FIXTURES / "bundle-v1-phase", directory)
    file = directory / data.draw(st.sampled_from(["bundle.json", "arrays.safetensors"]))
    content = file.read_bytes()
    corruption = data.draw(st.sampled_from(["remove", "truncate", "flip", "drop a key"]))
    offset = data.draw(st.integers(0, len(content) - 3))
    if corruption == "remove":
        file.unlink()
    elif corruption == "truncate":
        file.write_bytes(content[:offset])
    elif corruption == "flip":
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 0x81]) + content[offset + 1 :])
    else:
        settings = json.loads((directory / "bundle.json").read_text())
        del settings[data.draw(st.sampled_from(sorted(settings)))]
        (directory / "bundle.json").write_text(json.dumps(settings))
    with pytest.raises(ChirpmarkError, match="copy"):
        load_model(directory)


def test_crlf_is_accepted_and_a_later_format_raises(tmp_path):
    file = shutil.copytree(_FIXTURES / "bundle-v1-phase", tmp_path / "copy") / "bundle.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert len(load_model(file.parent).devices) == 3
    file.write_text(file.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(ChirpmarkError, match="format=3"):
        load_model(file.parent)
