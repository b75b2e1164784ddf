import numpy as np
import pytest
from helpers.files import create_packet_specs, write_recording
from helpers.packets import PacketSpec
from hypothesis import given
from hypothesis import strategies as st

from chirpmark import Radio
from chirpmark.extraction.channels import fit_channel_plan, remove_channel_offsets
from chirpmark.extraction.inputs import read_inputs
from chirpmark.io.read_options import ExtractionSettings, ReadOptions

DEVICE_CFOS_HZ = np.array([-21e3, -3e3, 500.0, 17e3])


@pytest.mark.parametrize(
    "channels_hz", [np.arange(-700e3, 800e3, 200e3), [-437.5e3, -97.5e3, 485e3], [-50e3, 150e3]]
)
@given(seed=st.integers(0, 1000))
def test_hopping_is_removed_from_the_cfo(channels_hz, seed):
    rng = np.random.default_rng(seed)
    device = np.arange(200) % 4
    cfo_hz = DEVICE_CFOS_HZ[device] + rng.choice(channels_hz, 200) + rng.normal(0, 5, 200)
    plan = fit_channel_plan(cfo_hz[:100], device[:100].astype(str))
    errors_hz = remove_channel_offsets(cfo_hz, plan) - DEVICE_CFOS_HZ[device]
    assert np.ptp(errors_hz) < 60


def test_cfo_without_hopping_is_unchanged_and_a_new_channel_is_on_the_raster():
    cfo_hz = DEVICE_CFOS_HZ + 260e3
    plan = fit_channel_plan(cfo_hz, np.array(list("abcd")))
    assert np.array_equal(remove_channel_offsets(cfo_hz, plan), cfo_hz)
    assert np.array_equal(remove_channel_offsets(cfo_hz - 400e3, plan), cfo_hz)


def read_chunks(path, trained, radio=None, **options):
    options = ReadOptions(sample_rate_hz=1e6, sf=7, **options)
    return list(read_inputs([str(path)], options, radio or Radio(), trained))


@pytest.mark.parametrize(
    ("trained", "center_hz", "expected_hz"),
    [
        (ExtractionSettings(868.3e6, [868.1e6, 868.3e6]), None, [3e3, 303e3]),
        (ExtractionSettings(868.0e6, [868.1e6, 868.6e6]), 868.3e6, [3e3, 3e3]),
        (ExtractionSettings(868.1e6), 868.3e6, [3e3, 503e3]),
        (ExtractionSettings(None, [-200e3, 300e3]), None, [3e3, 3e3]),
        (ExtractionSettings(), 868.3e6, [-197e3, 303e3]),
    ],
)
def test_cfo_has_the_reference_of_the_training_set(tmp_path, trained, center_hz, expected_hz):
    file = write_recording(tmp_path / "a.cu8", create_packet_specs(-197e3, 303e3))
    chunks = read_chunks(file, trained, center_hz=center_hz, bandwidth_hz=125e3)
    actual_hz = [chunk.batch.columns["removed_hz"][0] for chunk in chunks]
    np.testing.assert_allclose(actual_hz, expected_hz, atol=20)


def test_training_flags_and_bandwidth_apply_by_default(tmp_path):
    specs = [PacketSpec(5000, bandwidth_hz=203_125, inverted=True)]
    file, radio = write_recording(tmp_path / "a.cu8", specs), Radio(7, 203_125, 1_625_000)
    (chunk,) = read_chunks(file, ExtractionSettings(keep=["inverted"]), radio)
    assert chunk.batch.radio == radio
