from collections import Counter

import numpy as np
import pytest
from helpers.training import ROOT, read_csv_rows, read_metrics, run_training, simulate_batch
from scipy.signal import chirp

from chirpmark import ChirpmarkError, load_model
from chirpmark.dsp.channel import add_noise

pytestmark = pytest.mark.slow

KNOWN = {"accept": True, "inconclusive": None, "reject": False}


def compute_error_rates(predictions, labels, devices):
    """Return the rates of false acceptance, false rejection and misidentification."""
    decisions, named = (np.array([p[key] for p in predictions]) for key in ("decision", "device"))
    is_enrolled, is_accepted = np.isin(labels, devices), decisions == "accept"
    return (
        is_accepted[~is_enrolled].mean(),
        np.mean(decisions[is_enrolled] == "reject"),
        np.mean((is_accepted & (named != labels))[is_enrolled]),
    )


def test_run_accepts_enrolled_devices_and_no_unknown_device(phase_run):
    metrics, rows = read_metrics(phase_run), read_csv_rows(phase_run / "predictions.csv")
    enrolled = Counter(row["decision"] for row in rows if row["label"] < "sim07")
    assert metrics["test/true_accept_rate"] == enrolled["accept"] / 120 > 0.9
    assert metrics["test/inconclusive_rate"] == enrolled["inconclusive"] / 120
    assert metrics["test/misses"] == metrics["test/false_alarms"] == 0
    assert all(bool(row["reason"]) == (row["decision"] == "inconclusive") for row in rows)


@pytest.mark.parametrize("snr_db", [40, 30, 20, 10, 0])
def test_error_limits_hold_at_every_snr(phase_bundle, snr_db):
    batch = simulate_batch(devices=20, count=8, path="another_day", snr_db=snr_db)
    predictions = phase_bundle.identify(batch)
    assert all(p["known"] is KNOWN[p["decision"]] and "reason" in p for p in predictions)
    assert (
        max(compute_error_rates(predictions, batch.columns["label"], phase_bundle.devices)) <= 0.05
    )


def test_collisions_are_neither_accepted_nor_rejected(phase_bundle):
    bursts = simulate_batch(devices=6, count=5, path="another_day", snr_db=48).data
    interferer = 0.5 * chirp(np.arange(8192) % 2048 / 1e6, -62.5e3, 2.048e-3, 62.5e3, complex=True)
    predictions = phase_bundle.identify(bursts + interferer)
    assert {p["decision"] for p in predictions} == {"inconclusive"}
    assert all(p["device"] and "overlaps" in p["reason"] for p in predictions)


def test_an_ideal_chirp_is_not_accepted(phase_bundle):
    ideal = chirp(np.arange(8192) % 1024 / 1e6, -62.5e3, 1.024e-3, 62.5e3, complex=True)
    bursts, rng = np.tile(ideal, (20, 1)).astype(np.complex64), np.random.default_rng(0)
    bursts = add_noise(bursts, np.linspace(5, 100, 20), samples_per_chip=8, rng=rng)
    assert not any(p["known"] for p in phase_bundle.identify(bursts))


def test_a_burst_outside_the_calibrated_snr_range_keeps_its_device(phase_bundle):
    (prediction,) = phase_bundle.identify(simulate_batch(["sim03"], count=1, snr_db=75))
    assert (prediction["device"], prediction["decision"]) == ("sim03", "inconclusive")
    assert prediction["distance"] > 0 and "SNR" in prediction["reason"]


def test_target_rates_move_their_own_thresholds(phase_bundle):
    batch = simulate_batch(devices=8, count=10, path="another_day", snr_db=28)

    def count_decisions(**rates):
        return Counter(p["decision"] for p in phase_bundle.identify(batch, **rates))

    default, loose = count_decisions(), count_decisions(false_accept=0.3)
    assert loose["accept"] > default["accept"] and loose["reject"] == default["reject"]
    assert count_decisions(false_alarm=0.5)["reject"] > default["reject"]
    with pytest.raises(ChirpmarkError, match="false_accept"):
        count_decisions(false_accept=1)


def test_a_format_1_bundle_accepts_only_after_calibration(project):
    path = ROOT / "tests/fixtures/bundle-v1-phase"
    bursts = simulate_batch(count=10, path="another_day", snr_db=48)
    before = load_model(path).identify(bursts)
    assert all(p["known"] is None and "calibrate=true" in p["reason"] for p in before)

    data = "dataset.devices=3", "dataset.bursts_per_device=200", "robustness=false"
    after = load_model(run_training(project, f"bundle={path}", "calibrate=true", *data)).identify(
        bursts
    )
    assert [(p["device"], p["distance"]) for p in after] == [
        (p["device"], p["distance"]) for p in before
    ]
    assert np.mean([p["known"] is True for p in after]) > 0.6
    with pytest.raises(ChirpmarkError, match="bundle"):
        run_training(project, "calibrate=true", name="other")


def test_warm_heltec_boards_are_accepted_and_unknown_ones_are_not(real_data, project):
    data = "dataset=heltec", f"dataset.path={real_data}/heltec/wired_late", "robustness=false"
    data += "dataset.radio.symbols=[89,13,1,61,117,17,89,85]", "dataset.unknown=[esp32C,esp32D]"
    metrics = read_metrics(run_training(project, "experiment=phase", *data))
    assert metrics["test/true_accept_rate"] >= 0.9 and metrics["test/misses"] <= 0.025
