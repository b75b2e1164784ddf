import subprocess
import sys
import tracemalloc
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers.heltec import read_heltec

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Radio
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.lora.network import SimulatedNetwork
from chirpmark.lora.network_samples import simulate_isolated_packets
from chirpmark.monitor import verifier as verifier_module
from chirpmark.monitor.measurement import measure_samples
from chirpmark.monitor.verifier import Verifier

PREAMBLE = Radio(7, 125e3, 250e3)
CARRIER_HZ = 868.1e6 + 3000
PLL_PARAMETERS = {"genuine": (0.3, 2, 6), "impostor": (0.15, 3, 9)}


@cache
def simulate_device(name, snr_db=35):
    amplitude_rad, decay_chips, period_chips = PLL_PARAMETERS[name]
    rng = np.random.default_rng(0)
    device = replace(
        draw_impairments(rng),
        cfo_hz=0,
        loop_rad=amplitude_rad,
        loop_decay_chips=decay_chips,
        loop_period_chips=period_chips,
    )
    return simulate_bursts(device, PREAMBLE, np.full(40, 10_000), snr_db=snr_db, rng=rng)


@cache
def measure_device(name, snr_db=35):
    return [measure_samples(burst, PREAMBLE) for burst in simulate_device(name, snr_db)]


class Traffic:
    """Sends measured bursts at a chosen carrier, one a minute."""

    def __init__(self, addresses=("a",), **options):
        self.verifier, self.count = Verifier(**options), 0
        for _ in range(20):
            for address in addresses:
                self.send_packet(address=address)

    def send_packet(self, device="genuine", shift_hz=0.0, snr_db=35, address="a", counter=None):
        self.count += 1
        packet = measure_device(device, snr_db)[self.count % 40]
        packet = replace(packet, carrier_hz=packet.carrier_hz + CARRIER_HZ + shift_hz)
        return self.verifier.verify_measurement(packet, address, 60.0 * self.count, counter)

    def send_packets(self, count, *arguments, **options):
        return [self.send_packet(*arguments, **options) for _ in range(count)]


def count_statuses(results):
    return Counter(result.status for result in results)


def test_first_packets_are_learned_and_later_ones_match():
    verifier = Verifier()
    bursts = enumerate(simulate_device("genuine"))
    results = [verifier.verify(burst, PREAMBLE, "a", time_s) for time_s, burst in bursts]
    assert [result.status for result in results[:11]] == ["learning"] * 10 + ["match"]
    assert count_statuses(results)["match"] >= 28
    assert not any(result.alert for result in results)


@pytest.mark.parametrize("use_cfo", [True, False])
def test_copied_cfo_does_not_outweigh_the_step_response(use_cfo):
    traffic = Traffic(use_cfo=use_cfo)
    results = traffic.send_packets(3, "impostor")
    assert [(r.status, r.alert) for r in results] == [("mismatch", False)] + [
        ("mismatch", True)
    ] * 2
    results = traffic.send_packets(12)
    assert (results[0].status, results[0].alert, results[-1].alert) == ("match", True, False)


@pytest.mark.parametrize(("use_cfo", "expected"), [(True, "mismatch"), (False, "match")])
def test_cfo_is_tested_only_when_enabled(use_cfo, expected):
    assert Traffic(use_cfo=use_cfo).send_packet(shift_hz=1500).status == expected


@pytest.mark.parametrize("device", ["genuine", "impostor"])
def test_weak_packets_never_match_or_update_the_profile(device):
    traffic = Traffic()
    mean = traffic.verifier.profiles["a"].step.mean.copy()
    statuses = count_statuses(traffic.send_packets(40, device, snr_db=3))
    assert statuses["inconclusive"] >= 36
    assert "match" not in statuses
    np.testing.assert_array_equal(traffic.verifier.profiles["a"].step.mean, mean)


def test_weak_packets_cannot_lead_the_cfo_away_from_the_genuine_device():
    traffic = Traffic()
    for index in range(40):
        traffic.send_packet("impostor", shift_hz=15 * index, snr_db=3)
    assert traffic.send_packet().status == "match"


@pytest.mark.parametrize(("step_hz", "mismatch_count", "alert"), [(130, 3, False), (2000, 8, True)])
def test_lasting_cfo_step_is_relearned(step_hz, mismatch_count, alert):
    traffic = Traffic()
    traffic.send_packets(60)
    results = traffic.send_packets(12, shift_hz=step_hz)
    assert 1 <= count_statuses(results)["mismatch"] <= mismatch_count
    assert any(result.alert for result in results) == alert
    assert (results[-1].status, results[-1].alert) == ("match", False)


@pytest.mark.parametrize(
    ("device", "shift_hz"), [("impostor", 0), ("impostor", 5e3), ("genuine", 5e3)]
)
def test_impostor_with_most_of_the_traffic_does_not_take_over(device, shift_hz):
    traffic, forged, genuine = Traffic(), [], []
    for _ in range(12):
        forged += traffic.send_packets(9, device, shift_hz)
        genuine += traffic.send_packets(1)
    assert count_statuses(forged[9:]) == {"mismatch": 99}
    assert count_statuses(genuine)["match"] >= 11


@pytest.mark.parametrize("hops_hz", [(0, 200e3, -1e6), (0, 340e3, 922.5e3)], ids=["EU868", "IN865"])
def test_channels_are_found_without_a_plan(hops_hz):
    traffic = Traffic(addresses=())
    results = [traffic.send_packet(shift_hz=hop_hz) for hop_hz in hops_hz * 10]
    assert "mismatch" not in count_statuses(results)
    assert [result.channel_hz - 868.1e6 for result in results[-3:]] == list(hops_hz)
    assert [result.cfo_hz for result in results[-3:]] == pytest.approx([3000] * 3, abs=10)
    assert traffic.send_packet(shift_hz=hops_hz[1] + 900).status == "mismatch"


def test_receiver_step_is_shared_by_all_addresses():
    traffic = Traffic(addresses="abcdef")
    results = [traffic.send_packet(shift_hz=1800, address=address) for address in "abcdef" * 2]
    assert [result.status for result in results[:2]] == ["mismatch"] * 2
    assert "mismatch" not in count_statuses(results[2:])
    assert not any(result.alert for result in results)
    assert results[-1].cfo_hz == pytest.approx(3000, abs=20)


def test_receiver_drift_is_estimated_from_other_addresses():
    traffic = Traffic(addresses="abcdef")
    for index in range(200):
        traffic.send_packet(shift_hz=8 * index, address="abcde"[index % 5])
    assert traffic.verifier.shared.drift.offset_hz > 500


def test_unknown_gap_and_a_clock_that_goes_back_allow_for_drift():
    traffic = Traffic()
    traffic.verifier.mark_unknown_gap()
    assert traffic.send_packet(shift_hz=1500).status == "match"
    traffic.count = -100
    assert traffic.send_packet(shift_hz=-1500).status == "match"


def test_frame_counter_is_reported_and_raises_no_alert():
    traffic = Traffic()
    results = [traffic.send_packet(counter=counter) for counter in (65535, 0, 0, 0, 7, 2, 3)]
    expected = [None, None, "repeated", "repeated", None, "receding", None]
    assert [result.frame_counter_status for result in results] == expected
    assert not any(result.alert for result in results)
    traffic.send_packet("impostor", counter=500)
    assert traffic.send_packet(counter=4).frame_counter_status is None


def test_flood_of_addresses_evicts_no_learned_profile(monkeypatch):
    monkeypatch.setattr(verifier_module, "MAX_LEARNING_PROFILES", 5)
    monkeypatch.setattr(verifier_module, "MAX_LEARNED_PROFILES", 2)
    traffic = Traffic()
    for index in range(30):
        traffic.send_packet("impostor", address=f"forged{index}")
    assert len(traffic.verifier.profiles) == 6
    traffic.send_packets(10, address="b")
    assert traffic.send_packet(address="c").status == "inconclusive"
    assert "c" not in traffic.verifier.profiles
    assert traffic.send_packet().status == "match"


def test_memory_does_not_grow_with_the_packet_count():
    traffic, sizes = Traffic(), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(200):
            traffic.send_packet()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 200 * 100


def test_restart_continues_from_the_state_file(tmp_path):
    def send_attack(traffic):
        results = traffic.send_packets(2, shift_hz=2000, counter=3) + traffic.send_packets(3)
        results += traffic.send_packets(9, address="new")
        return [
            (r.status, r.alert, r.frame_counter_status, round(r.distance or 0, 1)) for r in results
        ]

    uninterrupted, stored = Traffic("ab"), Traffic("ab", state_path=tmp_path / "state.db")
    for traffic in uninterrupted, stored:
        traffic.send_packets(2, address="new")
        traffic.send_packet(shift_hz=2000, counter=3)
    stored.verifier.close()
    with Verifier(tmp_path / "state.db") as stored.verifier:
        assert send_attack(stored) == send_attack(uninterrupted)


def test_whole_packets_match_across_spreading_factors_and_channels():
    network = SimulatedNetwork(
        sensor_count=1, duration_s=50, spreading_factors=(7, 8, 9), impostor_start_s=40
    )
    verifier, results = Verifier(), {True: [], False: []}
    for truth, samples in simulate_isolated_packets(network, 250e3):
        radio = Radio(truth.sf, 125e3, 250e3, "auto")
        result = verifier.verify(
            samples, radio, truth.address, truth.time_s, center_hz=truth.channel_hz
        )
        results[truth.is_impostor].append(result)
    assert count_statuses(results[False]) == {"learning": 10, "match": 15}
    assert count_statuses(results[True]) == {"mismatch": 5}
    assert results[True][2].alert


@pytest.mark.parametrize(
    "samples",
    [
        np.zeros(2048, np.complex64),
        np.full(2048, np.nan, np.complex64),
        np.random.default_rng(0).standard_normal(4096).view(complex),
        np.random.default_rng(0).standard_normal(5120).view(complex),
        np.ones(100, np.complex64),
        np.ones(0, np.complex64),
    ],
    ids=["zeros", "NaN", "noise", "longer noise", "short", "empty"],
)
@pytest.mark.parametrize("symbols", ["auto", (0,) * 8])
def test_samples_without_a_packet_are_inconclusive(samples, symbols):
    verifier = Verifier()
    result = verifier.verify(samples, replace(PREAMBLE, symbols=symbols), "a", 0)
    assert (result.status, result.distance, verifier.profiles) == ("inconclusive", None, {})


def test_another_bandwidth_is_inconclusive():
    result = Traffic().verifier.verify(simulate_device("genuine")[0], Radio(7, 250e3, 500e3), "a")
    assert result.status == "inconclusive"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("samples", np.ones(2048)),
        ("address", ""),
        ("address", 5),
        ("time_s", np.nan),
        ("frame_counter", -1),
    ],
)
def test_invalid_argument_raises(name, value):
    arguments = {"samples": simulate_device("genuine")[0], "radio": PREAMBLE, "address": "a"}
    with pytest.raises(ChirpmarkError, match=name):
        Verifier().verify(**arguments | {name: value})


def test_real_boards_are_told_apart_without_cfo(real_data):
    batch, radio = read_heltec(real_data / "heltec/wired_late"), Radio(7, 250e3, 250e3, "auto")
    streams = [
        [measure_samples(burst, radio) for burst in board[:50]] for board in np.split(batch.data, 6)
    ]
    genuine, forged = [], []
    for board, stream in enumerate(streams):
        verifier = Verifier(use_cfo=False)
        for time_s, packet in enumerate(stream):
            result = verifier.verify_measurement(packet, "a", time_s)
            if time_s >= 20:
                other = streams[(board + 1 + time_s % 5) % 6][time_s]
                genuine.append(result)
                forged.append(verifier.verify_measurement(other, "a", time_s))
    assert count_statuses(genuine)["match"] >= 0.93 * len(genuine)
    assert count_statuses(genuine)["mismatch"] <= 0.02 * len(genuine)
    assert count_statuses(forged)["mismatch"] >= 0.93 * len(forged)


@pytest.mark.slow
def test_verifier_imports_no_training_library():
    code = (
        "import sys, chirpmark.monitor.verifier; "
        "assert not {'torch', 'lightning', 'mlflow', 'hydra'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_profile_basis_is_that_of_stored_state_files():
    packet = measure_device("genuine")[0]
    response = replace(packet.response, features=np.cos(np.arange(52))[None])
    verifier = Verifier()
    verifier.verify_measurement(replace(packet, response=response), "a")
    np.testing.assert_allclose(
        verifier.profiles["a"].step.mean[:3], [0.0312, -0.5157, 0.3208], atol=1e-3
    )
