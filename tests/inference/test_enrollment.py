import numpy as np
import pytest
from helpers.training import ROOT, simulate_batch

from chirpmark import ChirpmarkError, load_model
from chirpmark.inference.label_checks import LabelConflictError

pytestmark = pytest.mark.slow


def simulate_device(label, count=20, path="another_day", cfo_hz=None):
    """Return fresh bursts. `cfo_hz` replaces the device's CFO, so that only its PLL differs."""
    bursts = simulate_batch([label], count, path, snr_db=48).data
    if cfo_hz is None:
        return bursts
    tone = np.angle(np.sum(bursts[:, 1:] * bursts[:, :-1].conj()))
    return bursts * np.exp(1j * (2 * np.pi * cfo_hz / 1e6 - tone) * np.arange(8192))


def test_a_new_device_is_accepted_after_enrollment(phase_bundle, tmp_path):
    bursts = simulate_device("sim07", 60)
    phase_bundle.enroll(bursts[:40], "shed").save(tmp_path / "new")
    enrolled = load_model(tmp_path / "new")
    predictions = enrolled.identify(bursts[40:])
    assert {p["device"] for p in predictions} == {"shed"}
    assert np.mean([p["known"] is True for p in predictions]) > 0.5
    assert not any(p["known"] for p in enrolled.identify(simulate_device("sim08")))
    assert not enrolled.validation and len(enrolled.seen_signatures) == len(enrolled.seen)


def test_overlapping_labels_are_not_accepted_for_each_other(phase_bundle):
    bursts = simulate_device("sim07", 120)
    enrolled = phase_bundle.enroll(bursts[0::3], "shed").enroll(bursts[1::3], "barn", force=True)
    assert np.mean([p["known"] is True for p in enrolled.identify(bursts[2::3])]) <= 0.1


def test_fewer_bursts_widen_the_inconclusive_band(phase_bundle):
    bursts = simulate_device("sim07", 40)
    few, many = (
        phase_bundle.enroll(bursts[:count], "shed").create_decision_rule().thresholds
        for count in (2, 40)
    )
    assert (few.accept[-1] <= many.accept[-1]).all() and few.accept[-1, -1] < many.accept[-1, -1]
    assert (few.reject[-1] > many.reject[-1]).all()


@pytest.mark.parametrize(
    ("device", "label", "evidence"),
    [("sim02", "shed", "'sim02'"), ("sim07", "sim02", "CFO"), ("sim07", "SIM02", "'sim02'")],
)
def test_a_contradicted_label_needs_force(phase_bundle, device, label, evidence):
    bursts = simulate_device(device)
    with pytest.raises(LabelConflictError, match=evidence):
        phase_bundle.enroll(bursts, label)
    assert label in phase_bundle.enroll(bursts, label, force=True).devices


def test_another_device_with_a_copied_cfo_does_not_join_a_label(phase_bundle):
    cfo_hz = phase_bundle.calibration.cfo_hz[1]
    with pytest.raises(LabelConflictError, match="distance"):
        phase_bundle.enroll(simulate_device("sim07", cfo_hz=cfo_hz), "sim02")
    updated = phase_bundle.enroll(simulate_device("sim02"), "sim02")
    assert updated.calibration.burst_counts[1] == phase_bundle.calibration.burst_counts[1] + 20


def test_directories_of_two_devices_do_not_share_a_label(phase_bundle, tmp_path):
    for name, device, start in ("a", "sim07", 0), ("b", "sim07", 10), ("c", "sim08", 0):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "bursts.npy", simulate_device(device, cfo_hz=0)[start:][:10])
    assert "shed" in phase_bundle.enroll([tmp_path / "a", tmp_path / "b"], "shed").devices
    with pytest.raises(LabelConflictError, match=r"/c'.*/a'"):
        phase_bundle.enroll([tmp_path / "a", tmp_path / "c"], "shed")


def test_a_removed_device_is_not_accepted_and_can_be_enrolled_again(phase_bundle, tmp_path):
    phase_bundle.remove_devices(["sim02"]).rename_device("sim03", "door").save(tmp_path / "new")
    edited = load_model(tmp_path / "new")
    assert edited.devices == ["sim01", "door", "sim04", "sim05", "sim06"]
    assert not any(p["known"] for p in edited.identify(simulate_device("sim02")))
    assert {p["device"] for p in edited.identify(simulate_device("sim03"))} == {"door"}
    assert "sim02" in edited.enroll(simulate_device("sim02", path="first_day"), "sim02").devices


def test_invalid_edits_raise():
    bundle = load_model(ROOT / "tests/fixtures/bundle-v1-phase")
    with pytest.raises(ChirpmarkError, match="'door'"):
        bundle.remove_devices("door")
    with pytest.raises(ChirpmarkError, match="one device"):
        bundle.remove_devices(bundle.devices)
    with pytest.raises(ChirpmarkError, match="new_label"):
        bundle.rename_device("sim01", "Sim02")
    with pytest.raises(ChirpmarkError, match="label"):
        bundle.enroll(simulate_device("sim07"), " ")
    with pytest.raises(ChirpmarkError, match="offsets"):
        bundle.enroll(simulate_device("sim07"), "shed", offsets="-19k:-17k")
