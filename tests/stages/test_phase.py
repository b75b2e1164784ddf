from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.heltec import RADIO, read_heltec
from omegaconf import OmegaConf
from scipy.signal import lfilter
from sklearn.metrics import recall_score, roc_auc_score

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import build_component
from chirpmark.core.types import Batch, Radio
from chirpmark.datasets.splitting import split_rows
from chirpmark.dsp.channel import add_noise, compute_phasor
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.dsp.phase.metric import AXIS_COUNT
from chirpmark.dsp.phase.wraps import TOO_FEW_WRAPS
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.extraction.packet_features import PACKET_OPTIONS, measure_packet_features
from chirpmark.lora.network import SimulatedNetwork
from chirpmark.lora.network_samples import simulate_isolated_packets
from chirpmark.lora.receiver import decode_stream
from chirpmark.stages.align import Align, corrected

EXPERIMENT = OmegaConf.load(Path(__file__).parents[2] / "conf/experiment/phase.yaml")
SMALL = Radio(7, 125e3, 250e3)


def make_devices(count):
    """Return devices with fixed, distinct PLL parameters. Random ones may nearly coincide."""
    pll_parameters = [
        (0.15, 2, 6),
        (0.25, 2, 6),
        (0.2, 3, 5),
        (0.2, 3, 8),
        (0.3, 1.5, 4),
        (0.3, 3, 7),
    ]
    return [
        replace(
            draw_impairments(np.random.default_rng([0, k])),
            loop_rad=amplitude_rad,
            loop_decay_chips=decay,
            loop_period_chips=period,
        )
        for k, (amplitude_rad, decay, period) in enumerate(pll_parameters[:count])
    ]


def simulate_batch(
    transmitters, radio, count, seed, apply_receiver=lambda x: x, snr_db=30, **channel
):
    rng = np.random.default_rng(seed)
    bursts = [
        simulate_bursts(transmitter, radio, np.arange(count), snr_db=snr_db, rng=rng, **channel)
        for transmitter in transmitters
    ]
    labels = np.repeat([f"d{k}" for k in range(len(transmitters))], count)
    return Align().transform(Batch(apply_receiver(np.vstack(bursts)), radio, {"label": labels}))


class PhaseModel:
    def __init__(self, bursts, cfo=False, hold_test=False):
        rows = np.arange(len(bursts))
        splits = split_rows(bursts.columns, rows, shuffle=False, seed=0, hold_test=hold_test)
        train, val, self.test = (bursts[rows] for rows in splits.values())
        self.stage = build_component("preproc", {"name": "phase", "cfo": cfo, **EXPERIMENT.preproc})
        self.stage.fit(train)
        self.gallery = build_component("gallery", EXPERIMENT.model.gallery)
        self.gallery.fit(self.embed_bursts(train), train.columns["label"])
        self.gallery.calibrate(self.embed_bursts(val), val.columns["label"])

    def embed_bursts(self, bursts):
        return self.stage.transform(bursts).data

    def predict_labels(self, bursts):
        return np.array(self.gallery.devices)[
            self.gallery.match_embeddings(self.embed_bursts(bursts))[0].argmax(1)
        ]

    def compute_accuracy(self, bursts):
        return recall_score(bursts.columns["label"], self.predict_labels(bursts), average="macro")

    def compute_distances(self, bursts):
        return self.gallery.match_embeddings(self.embed_bursts(bursts))[1]

    def compute_rejection_rate(self, bursts):
        return np.mean(self.compute_distances(bursts) > self.gallery.compute_threshold(0.01))


@pytest.fixture(scope="module")
def phase_model():
    return PhaseModel(simulate_batch(make_devices(5), SMALL, 80, 0))


@pytest.mark.parametrize(
    "radio",
    [
        Radio(),
        Radio(7, 125e3, 125e3),
        Radio(7, 125e3, 200e3),
        Radio(8, 250e3, 1.024e6, (200, 3, 77, 77, 130, 255)),
        Radio(11, 125e3, 250e3),
    ],
    ids=lambda radio: f"{radio} at {radio.sample_rate_hz:g}",
)
def test_simulated_devices_are_classified_under_multipath(radio):
    model = PhaseModel(simulate_batch(make_devices(4), radio, 40, 0))
    multipath_bursts = simulate_batch(make_devices(4), radio, 20, 1, drift_hz=600, multipath=True)
    # At one sample a chip, the PLL step response is aliased.
    assert model.compute_accuracy(multipath_bursts) > (0.92 if radio.samples_per_chip > 1 else 0.75)
    assert model.compute_rejection_rate(multipath_bursts) < 0.15


def test_noise_does_not_make_strangers_of_known_devices(phase_model):
    assert (
        phase_model.compute_rejection_rate(simulate_batch(make_devices(5), SMALL, 40, 1, snr_db=12))
        < 0.05
    )


def test_unknown_devices_are_detected_and_can_be_enrolled():
    model, bursts = (
        PhaseModel(simulate_batch(make_devices(4), SMALL, 80, 0)),
        simulate_batch(make_devices(6), SMALL, 40, 1),
    )
    labels = bursts.columns["label"]
    assert roc_auc_score(labels > "d3", model.compute_distances(bursts)) > 0.95
    for label in "d4", "d5":
        model.gallery.enroll(model.embed_bursts(bursts[labels == label][:5]), label)
    assert model.compute_accuracy(simulate_batch(make_devices(6), SMALL, 20, 2)) > 0.97


def make_cfo_only_pair():
    """Return two transmitters that differ only in CFO."""
    return [replace(make_devices(1)[0], cfo_hz=hz, warm_up_hz=0) for hz in (-2100, -2500)]


def test_receiver_notch_does_not_leak_the_cfo():
    def apply_receiver(x):
        return (lfilter([1, -1], [1, -0.987], x) + 0.1).astype(np.complex64)

    train, test = (
        simulate_batch(make_cfo_only_pair(), SMALL, 150, seed, apply_receiver) for seed in (0, 1)
    )
    aligned = corrected(train)
    contrast = aligned[150:].mean(axis=0) - aligned[:150].mean(axis=0)
    assert roc_auc_score(test.columns["label"], (corrected(test) @ contrast.conj()).real) > 0.99
    # A small leak remains.
    assert PhaseModel(train).compute_accuracy(test) < 0.8


def test_cfo_is_used_only_when_enabled_and_may_drift():
    train, test = (simulate_batch(make_cfo_only_pair(), SMALL, 100, seed) for seed in (0, 1))
    assert PhaseModel(train).compute_accuracy(test) < 0.62
    model = PhaseModel(train, cfo=True)
    assert model.compute_accuracy(test) == 1
    assert (
        model.compute_rejection_rate(
            simulate_batch(make_cfo_only_pair(), SMALL, 50, 2, drift_hz=870)
        )
        < 0.05
    )
    assert (
        model.compute_rejection_rate(
            simulate_batch(make_cfo_only_pair(), SMALL, 50, 2, drift_hz=10e3)
        )
        == 1
    )


def test_embedding_is_invariant_to_gain_phase_and_cfo(phase_model):
    bursts = simulate_batch(make_devices(2), SMALL, 4, 1)
    rotated = 40 * bursts.data * compute_phasor(0.3 + 0.031 * np.arange(SMALL.burst_samples))
    embeddings = phase_model.embed_bursts(Align().transform(bursts.with_data(rotated)))
    np.testing.assert_allclose(embeddings, phase_model.embed_bursts(bursts), atol=2e-3)


def test_state_is_real_valued_and_output_is_independent_of_batch_size(phase_model):
    copy = build_component("preproc", phase_model.stage.settings)
    copy.state = {key: value.copy() for key, value in phase_model.stage.state.items()}
    assert all(value.dtype.kind == "f" for value in copy.state.values())
    bursts = simulate_batch(make_devices(2), SMALL, 4, 1)
    np.testing.assert_allclose(
        copy.transform(bursts[5:6]).data[0], phase_model.embed_bursts(bursts)[5], atol=1e-4
    )


@pytest.mark.parametrize(
    "radio", [Radio(5, 125e3, 125e3, (0,)), Radio(7, 125e3, 250e3, (5, 5))], ids=str
)
def test_few_short_noiseless_bursts_give_finite_distances(radio):
    bursts = simulate_batch(make_devices(2), radio, 1, 0, snr_db=200)[np.repeat([0, 1], 10)]
    assert np.isfinite(PhaseModel(bursts).compute_distances(bursts)).all()


def test_non_boolean_parameter_raises():
    with pytest.raises(ChirpmarkError, match=r"preproc\.cfo"):
        build_component("preproc", {"name": "phase", "cfo": "maybe"})


@pytest.fixture(scope="module")
def wired(real_data):
    return Align().transform(read_heltec(real_data / "heltec/wired"))


@pytest.mark.parametrize("cfo", [False, True])
def test_real_boards_are_classified_later_in_their_recording(wired, cfo):
    model = PhaseModel(wired, cfo, hold_test=True)
    assert model.compute_accuracy(model.test) >= 0.995
    assert model.compute_rejection_rate(model.test) < 0.02
    noisy = add_noise(model.test.data, 15, samples_per_chip=1, rng=np.random.default_rng(0))
    assert model.compute_rejection_rate(Align().transform(model.test.with_data(noisy))) < 0.05


@pytest.mark.slow
def test_real_board_enrolled_cold_is_classified_when_warm(wired):
    labels, recalls = wired.columns["label"], []
    for board in np.unique(labels):
        model, board_bursts = PhaseModel(wired[labels != board]), wired[labels == board]
        model.gallery.enroll(model.embed_bursts(board_bursts[:50]), board)
        recalls.append(np.mean(model.predict_labels(board_bursts[50:]) == board))
    assert np.mean(recalls) >= 0.9


def simulate_auto_batch(transmitters, radio, count, seed, **options):
    batch = simulate_batch(transmitters, radio, count, seed, **options)
    auto = Batch(batch.data, replace(radio, symbols="auto"), {"label": batch.columns["label"]})
    return Align().transform(auto)


@pytest.fixture(scope="module")
def auto_model():
    radio = replace(SMALL, symbols=RADIO.symbols)
    return PhaseModel(simulate_auto_batch(make_devices(4), radio, 60, 0, snr_db=35))


@pytest.mark.parametrize(
    "radio",
    [
        SMALL,
        Radio(7, symbols=(90, 12, 3, 61, 117, 17, 89, 85)),
        Radio(9, 125e3, 250e3, (401, 77) * 4),
    ],
    ids=str,
)
def test_auto_model_classifies_any_payload_and_spreading_factor(auto_model, radio):
    bursts = simulate_auto_batch(make_devices(4), radio, 15, 1, snr_db=35, multipath=True)
    np.testing.assert_array_equal(bursts.columns["symbols"][0], radio.symbols)
    assert auto_model.compute_accuracy(bursts) >= 0.95


def test_auto_model_rejects_a_burst_without_isolated_wraps(auto_model):
    bursts = simulate_batch(make_devices(1), replace(SMALL, symbols=(1, 5, 9, 13) * 2), 2, 1)
    embedded = auto_model.stage.transform(bursts)
    assert list(embedded.columns["reason"]) == [TOO_FEW_WRAPS] * 2
    assert np.isfinite(embedded.data).all()


def test_auto_model_does_not_see_the_cfo_through_the_receiver_notch():
    def apply_receiver(x):
        return (lfilter([1, -1], [1, -0.987], x) + 0.1).astype(np.complex64)

    train, test = (
        simulate_auto_batch(make_cfo_only_pair(), SMALL, 150, seed, apply_receiver=apply_receiver)
        for seed in (0, 1)
    )
    assert PhaseModel(train).compute_accuracy(test) < 0.62


def test_whole_packet_features_replace_the_preamble_where_decoded(auto_model):
    network = SimulatedNetwork(sensor_count=1, duration_s=24, snr_db=(15, 15))
    bursts, features = [], []
    for _, samples in simulate_isolated_packets(network, 250e3, padding_symbols=1):
        detector = PacketDetector(250e3, sf=7, bandwidth_hz=125e3)
        ((packet, decoded),) = decode_stream(
            detector, detector.process_chunks([samples]), PACKET_OPTIONS
        )
        bursts.append(packet.samples)
        features.append(measure_packet_features(decoded))
    features[0] = measure_packet_features(None)
    batch = Align().transform(Batch(np.array(bursts), Radio()))
    preamble = auto_model.embed_bursts(batch)[:, :AXIS_COUNT]
    whole = auto_model.embed_bursts(batch.with_columns(packet_features=np.array(features)))
    np.testing.assert_array_equal(whole[0, :AXIS_COUNT], preamble[0])
    assert whole[1:, :AXIS_COUNT].var(axis=0).sum() < preamble.var(axis=0).sum() / 3


def test_methods_for_fixed_symbols_raise_on_auto(phase_model):
    bursts = simulate_auto_batch(make_devices(1), SMALL, 2, 0)
    for transform in corrected, phase_model.embed_bursts:
        with pytest.raises(ChirpmarkError, match=r"dataset\.radio\.symbols"):
            transform(bursts)


def test_real_boards_are_classified_under_another_header(real_data):
    radio = replace(RADIO, symbols="auto")
    train, test = (
        Align().transform(replace(read_heltec(real_data / "heltec" / name)[::3], radio=radio))
        for name in ("wired", "wired_late")
    )
    assert set(map(tuple, train.columns["symbols"])) == {RADIO.symbols}
    assert PhaseModel(train).compute_accuracy(test) >= 0.9
