"""The packet generator and the simulated network."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers.lora_packets import encode_reference
from helpers.packets import PacketSpec, synthesize_waveform

from chirpmark import ChirpmarkError, Radio
from chirpmark.dsp.simulator import draw_impairments, synthesize_transmission
from chirpmark.extraction.decoding import decode
from chirpmark.lora.generator import build_packet_layout, synthesize_packet
from chirpmark.lora.network import SimulatedNetwork, iter_transmissions
from chirpmark.lora.network_samples import simulate_isolated_packets, simulate_network

DEVICE = draw_impairments(np.random.default_rng(0))
DAY_S = 86_400


def test_unimpaired_packet_matches_the_reference_waveform():
    # 19 bytes fill the last block, so there is no padding to differ in.
    payload, rate_hz = bytes(range(19)), 2e6
    spec = PacketSpec(200.3, payload=encode_reference(payload, 7), sync_word=0x34, ppm=30)
    ideal = replace(DEVICE, loop_rad=0, turn_on_dip=0, ripple=0, iq_image=0)
    layout = build_packet_layout(payload, 7, 125e3, sync_word=0x34)

    actual = synthesize_packet(ideal, layout, 125e3 * (1 + 30e-6), rate_hz, spec.start_sample)

    indices = np.arange(210, int(spec.end_sample(rate_hz)) - 10)
    expected = synthesize_waveform(spec, indices, rate_hz)
    # The reference has no anti-aliasing filter.
    np.testing.assert_allclose(actual[indices], expected, atol=0.05)


@pytest.mark.parametrize("rate_hz", [500e3, 2.4e6])
def test_packet_preamble_has_the_burst_simulators_impairments(rate_hz):
    radio = Radio(7, 125e3, rate_hz, (0,) * 8 + (24, 32))
    expected = synthesize_transmission(DEVICE, radio, np.array([0.3]), np.zeros(1))[0]
    layout = build_packet_layout(b"payload", 7, 125e3, sync_word=0x34)
    actual = synthesize_packet(DEVICE, layout, 125e3, rate_hz, 0.3)[: len(expected)]
    # The anti-aliasing filters differ. The PLL's response peaks at over 0.1.
    np.testing.assert_allclose(actual[100:-200], expected[100:-200], atol=0.015)


def test_recording_decodes_to_the_transmitted_packets():
    network = SimulatedNetwork(duration_s=1.2, interval_s=1, spreading_factors=(7, 8, 9))
    expected = list(iter_transmissions(network))
    samples = np.concatenate(list(simulate_network(network, 2e6)))

    packets = list(decode(samples, sample_rate_hz=2e6, bandwidth_hz=125e3))

    assert len(samples) == 2_400_000 and len({packet["address"] for packet in packets}) == 20
    for packet, truth in zip(packets, expected, strict=True):
        assert (packet["payload"], packet["address"]) == (truth.payload, truth.address)
        assert (packet["sf"], packet["frame_counter"]) == (truth.sf, truth.frame_counter)
        assert packet["start_sample"] == pytest.approx(truth.time_s * 2e6, abs=4)
        carrier_hz = network.center_hz + packet["offset_hz"]
        assert carrier_hz == pytest.approx(truth.channel_hz + truth.cfo_hz, abs=100)
        assert packet["clock_error_ppm"] == pytest.approx(1e6 * truth.crystal_error, abs=6)


@pytest.mark.parametrize("sf", [5, 6, 11])
def test_isolated_packets_decode_at_their_snr(sf):
    network = SimulatedNetwork(2, 1200, 600, spreading_factors=[sf], snr_db=(5, 15))
    pairs = list(simulate_isolated_packets(network, 500e3, padding_symbols=20))
    assert len(pairs) == 4
    for truth, samples in pairs:
        (packet,) = decode(samples, sample_rate_hz=500e3, sf=sf, bandwidth_hz=125e3)
        assert (packet["payload"], packet["address"]) == (truth.payload, truth.address)
        assert packet["snr_db"] == pytest.approx(truth.snr_db, abs=2)


def test_dense_traffic_hops_and_never_collides():
    packets = list(iter_transmissions(SimulatedNetwork(duration_s=3, interval_s=0.1)))
    assert [packet.time_s for packet in packets] == sorted(packet.time_s for packet in packets)
    channels = {packet.channel_hz for packet in packets}
    assert len(channels) == 8
    for channel_hz in channels:
        times = [(p.time_s, p.end_s) for p in packets if p.channel_hz == channel_hz]
        assert (np.diff(np.ravel(times)) > 0).all()


def test_receiver_drift_is_common_and_temperature_drift_is_not():
    def measure_swings_ppm(**fields):
        packets = list(iter_transmissions(SimulatedNetwork(3, DAY_S, 1800, **fields)))
        errors = np.reshape([packet.crystal_error for packet in packets], (-1, 3))
        return 1e6 * np.ptp(errors, axis=0)

    receiver = measure_swings_ppm(temperature_swing_k=0, receiver_drift_ppm=2)
    temperature = measure_swings_ppm(temperature_swing_k=10)
    assert receiver == pytest.approx([2] * 3, abs=0.02)
    assert (temperature > 1).all() and (temperature < 4).all() and np.ptp(temperature) > 0.1


@pytest.mark.parametrize("copies_cfo", [False, True])
def test_impostor_claims_the_first_address_from_its_start_time(copies_cfo):
    network = SimulatedNetwork(
        3, 100, 10, impostor_start_s=50, impostor_packets=4, impostor_copies_cfo=copies_cfo
    )
    packets = [packet for packet in iter_transmissions(network) if packet.address == "260B0001"]
    genuine, impostor = packets[0], next(packet for packet in packets if packet.is_impostor)
    assert Counter(packet.is_impostor for packet in packets) == {False: 10, True: 20}
    assert impostor.time_s >= 50
    assert impostor.device.loop_period_chips != genuine.device.loop_period_chips
    assert (abs(impostor.crystal_error - genuine.crystal_error) < 2e-8) == copies_cfo


@pytest.mark.parametrize(
    "fields",
    [{"sensor_count": 0}, {"spreading_factors": [4]}, {"snr_db": (9, 3)}, {"channels_hz": []}],
)
def test_invalid_network_names_the_parameter(fields):
    with pytest.raises(ChirpmarkError, match=next(iter(fields))):
        SimulatedNetwork(**fields)
