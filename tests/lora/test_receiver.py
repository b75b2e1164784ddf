"""`chirpmark.decode` on packets that lora-phy encodes, and on real ones."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.lora_packets import (
    DATA_SHEET_SNR_DB,
    create_packet_spec,
    create_uplink,
    encode_reference,
    record_uplinks,
)
from helpers.packets import generate_interference, synthesize_recording
from hypothesis import given, settings
from hypothesis import strategies as st

from chirpmark import ChirpmarkError
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.extraction.decoding import decode
from chirpmark.lora.coding import PhyHeader, encode_frame
from chirpmark.lora.packet import DecodeOptions
from chirpmark.lora.receiver import decode_stream

RATE_HZ = 250e3
UPLINK, ADDRESS = create_uplink(np.random.default_rng(0))
SYMBOLS = encode_reference(UPLINK, 7)


def decode_specs(specs, rate_hz=RATE_HZ, **options):
    options = {"sf": specs[0].sf, "bandwidth_hz": specs[0].bandwidth_hz} | options
    return list(decode(synthesize_recording(specs, rate_hz), sample_rate_hz=rate_hz, **options))


@pytest.mark.parametrize("sf", range(7, 13))
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_any_payload_coding_rate_and_crystal_error(sf, seed):
    rng = np.random.default_rng([sf, seed])
    payload, codeword_bits = rng.bytes(round(255 ** rng.uniform())), int(rng.integers(5, 9))
    ppm, symbols = rng.uniform(-40, 40), encode_reference(payload, sf, codeword_bits)
    spec = create_packet_spec(symbols, rng.uniform(0, 9000), ppm, sf=sf, snr_db=0)

    (packet,) = decode_specs([spec])

    assert (packet["payload"], packet["crc_ok"]) == (payload, True)
    assert (packet["coding_rate"], packet["sync_word"]) == (f"4/{codeword_bits}", 0x34)
    assert tuple(packet["symbols"]) == symbols


@pytest.mark.parametrize(("sf", "ppm"), [(7, 40), (12, -40)])
def test_longest_packet_is_tracked_in_bounded_memory(sf, ppm):
    payload = np.random.default_rng(sf).bytes(255)
    spec = create_packet_spec(encode_reference(payload, sf, 8), 5000.3, ppm, sf=sf)
    samples = synthesize_recording([replace(spec, snr_db=DATA_SHEET_SNR_DB[sf])], RATE_HZ)
    detector = PacketDetector(RATE_HZ, sf=sf, bandwidth_hz=125e3, n_symbols=0)
    buffered = []

    def iter_batches():
        for batch in detector.process_chunks(np.array_split(samples, len(samples) // 30_000)):
            buffered.append(detector.buffer.end - detector.buffer.begin)
            yield batch

    ((_, packet),) = decode_stream(detector, iter_batches(), DecodeOptions())

    assert (packet.frame.payload, packet.frame.crc_ok) == (payload, True)
    assert packet.clock_error_ppm == pytest.approx(ppm, abs=3)
    assert packet.end_sample == pytest.approx(spec.end_sample(RATE_HZ), abs=0.5)
    # The frame alone has over 400 symbols.
    assert max(buffered) < 30_000 + 60 * spec.symbol_samples(RATE_HZ)


@pytest.mark.parametrize("sf", range(7, 13))
def test_packets_at_the_data_sheet_limit(sf):
    count = 20 if sf < 10 else 4
    samples, payloads, _ = record_uplinks(count, sf, DATA_SHEET_SNR_DB[sf], RATE_HZ, seed=sf)
    packets = decode(samples, sample_rate_hz=RATE_HZ, sf=sf, bandwidth_hz=125e3)
    intact = [packet["payload"] for packet in packets if packet["crc_ok"]]
    assert set(intact) <= set(payloads) and len(intact) >= 0.9 * count


def test_marginal_packets_never_have_a_wrong_address():
    samples, payloads, _ = record_uplinks(150, 7, -10.5, RATE_HZ, seed=0)
    packets = list(decode(samples, sample_rate_hz=RATE_HZ, sf=7, bandwidth_hz=125e3))
    intact = [packet for packet in packets if packet["crc_ok"]]
    failed = [packet for packet in packets if not packet["crc_ok"]]
    assert len(intact) > 10 and len(failed) > 5
    assert {packet["payload"][:-2] for packet in intact} <= {payload[:-2] for payload in payloads}
    assert {(packet["address"], packet["frame_counter"]) for packet in failed} == {(None, None)}


def test_noise_and_interference_give_no_packet():
    assert not list(decode(generate_interference(1e6, 2e6), sample_rate_hz=1e6))


@pytest.mark.parametrize(("sf", "ldro"), [(7, True), (11, False)])
@pytest.mark.parametrize("crc", [True, False])
def test_ldro_is_inferred_against_the_16_ms_rule(sf, ldro, crc):
    symbols = encode_reference(UPLINK, sf, ldro=ldro, crc=crc)
    (packet,) = decode_specs([create_packet_spec(symbols, 900.5, 20, sf=sf, snr_db=-3)])
    assert (packet["payload"], packet["ldro"], packet["crc_ok"]) == (UPLINK, ldro, crc or None)
    assert packet["address"] == (ADDRESS if crc else None)


@pytest.mark.parametrize("crc", [True, False])
def test_implicit_header_decodes_only_with_its_parameters(crc):
    symbols = encode_reference(UPLINK, 8, 7, crc=crc, explicit=False)
    specs = [create_packet_spec(symbols, 900.5, sf=8)]
    (packet,) = decode_specs(specs, implicit_length=20, coding_rate="4/7", has_crc=crc)
    assert (packet["payload"], packet["crc_ok"]) == (UPLINK, crc or None)
    assert not decode_specs(specs)


@pytest.mark.parametrize(
    ("sf", "bandwidth_hz", "rate_hz"),
    [(5, 125e3, 1e6), (6, 500e3, 2e6), (8, 62.5e3, 250e3), (7, 125e3, 125e3), (7, 125e3, 200e3)],
)
def test_settings_are_found_from_the_sample_rate_alone(sf, bandwidth_hz, rate_hz):
    symbols = tuple(encode_frame(UPLINK, PhyHeader(20), sf, ldro=False))
    spec = create_packet_spec(symbols, 9000.4, 9, sf=sf, bandwidth_hz=bandwidth_hz, n_upchirps=12)
    (packet,) = decode_specs([spec], rate_hz, sf=None, bandwidth_hz=None)
    assert (packet["sf"], packet["bandwidth_hz"], packet["address"]) == (sf, bandwidth_hz, ADDRESS)


@pytest.mark.parametrize(("bandwidth_hz", "rate_hz"), [(812.5e3, 2e6), (7812.5, 48e3)])
def test_other_bandwidths_decode_when_specified(bandwidth_hz, rate_hz):
    spec = create_packet_spec(SYMBOLS, 9000.4, 2, bandwidth_hz=bandwidth_hz)
    assert [packet["address"] for packet in decode_specs([spec], rate_hz)] == [ADDRESS]


def test_inverted_downlink_has_a_payload_and_no_address():
    downlink = b"\x60" + UPLINK[1:]
    spec = create_packet_spec(encode_reference(downlink, 7), 900.5, 25, inverted=True)
    (packet,) = decode_specs([spec])
    assert (packet["payload"], packet["flags"]) == (downlink, ["inverted"])
    assert (packet["protocol"], packet["address"]) == ("lorawan", None)


def test_carrier_drift_is_tracked():
    spec = create_packet_spec(encode_reference(UPLINK * 3, 12), 9000, 10, sf=12, snr_db=-15)
    samples = synthesize_recording([spec], RATE_HZ)
    # 100 Hz/s moves the carrier by 9 bins during the packet.
    samples *= np.exp(1j * np.pi * 100 * (np.arange(len(samples)) / RATE_HZ) ** 2)
    (packet,) = decode(samples, sample_rate_hz=RATE_HZ, sf=12, bandwidth_hz=125e3)
    assert (packet["payload"], packet["crc_ok"]) == (UPLINK * 3, True)


@pytest.mark.parametrize("step_db", [-20, 20])
def test_gain_step_inside_the_payload(step_db):
    samples = synthesize_recording([create_packet_spec(SYMBOLS, 900.5, snr_db=0)], RATE_HZ)
    samples[7500:] *= 10 ** (step_db / 20)
    (packet,) = decode(samples, sample_rate_hz=RATE_HZ, sf=7, bandwidth_hz=125e3)
    assert (packet["payload"], packet["crc_ok"]) == (UPLINK, True)


def test_overlapping_packets_are_returned_in_order_of_their_start():
    specs = [
        create_packet_spec(encode_reference(UPLINK, 9), 9000, 5, -2e5, sf=9, snr_db=10),
        create_packet_spec(SYMBOLS, 70_000, -8, -2e5, snr_db=10),
        create_packet_spec(SYMBOLS, 90_000, 12, 0.0, snr_db=35),
    ]
    packets = decode_specs(specs, 1e6, sf=None)
    assert [packet["payload"] for packet in packets] == [UPLINK] * 3
    starts = [packet["start_sample"] for packet in packets]
    assert starts == pytest.approx([9000, 70_000, 90_000], abs=2)


def test_result_does_not_depend_on_the_chunking():
    samples, payloads, _ = record_uplinks(3, 7, 0, 1e6, seed=0)
    results = []
    for chunk_count in (1, 97):
        detector = PacketDetector(1e6, sf=7, bandwidth_hz=125e3, n_symbols=0)
        batches = detector.process_chunks(np.array_split(samples, chunk_count))
        pairs = decode_stream(detector, batches, DecodeOptions(samples_per_chip=4))
        results.append([packet for _, packet in pairs])
    for whole, chunked, payload in zip(*results, payloads, strict=True):
        assert whole.frame.payload == chunked.frame.payload == payload
        np.testing.assert_allclose(chunked.aligned.samples, whole.aligned.samples, atol=1e-4)


@pytest.mark.parametrize("samples_per_chip", [1, 2, 4, 8])
def test_aligned_samples_match_the_ideal_symbols(samples_per_chip):
    payload = UPLINK * 5
    spec = create_packet_spec(encode_reference(payload, 9), 9000.37, 35, 1e5, sf=9, snr_db=50)
    (packet,) = decode_specs([spec], 1e6, samples_per_chip=samples_per_chip)

    time_chips = np.arange(512 * samples_per_chip) / samples_per_chip
    frequency = (packet["symbols"][:, None] + time_chips + 0.5 / samples_per_chip) % 512 / 512 - 0.5
    ideal = np.exp(2j * np.pi * (np.cumsum(frequency, axis=1) - frequency) / samples_per_chip)
    residual = packet["samples"] * ideal.conj()
    # A delay of 0.03 chips, or a CFO of 0.03 bins, would lower this to 0.9985.
    assert (np.abs(residual.mean(axis=1)) / np.abs(residual).mean(axis=1)).min() > 0.9985


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"sample_rate_hz": None}, "sample_rate_hz"),
        ({"implicit_length": 256}, "implicit_length"),
        ({"coding_rate": "4/5"}, "implicit_length"),
        ({"implicit_length": 8, "coding_rate": "4/9"}, "coding_rate"),
        ({"protocol": "sigfox"}, "protocol"),
        ({"samples_per_chip": 3}, "samples_per_chip"),
    ],
)
def test_invalid_arguments_raise_before_iteration(arguments, parameter):
    with pytest.raises(ChirpmarkError, match=parameter):
        decode(np.zeros(1000, np.complex64), **{"sample_rate_hz": 1e6} | arguments)


def test_real_lorawan_uplinks(real_data):
    (clipped,) = decode(real_data / "packets/lorawan_sf8_868M_1000k.cu8", sample_rate_hz=1e6)
    assert clipped["payload_hex"] == "40332211008011000518e650f8af35bf483b024fec"
    assert (clipped["crc_ok"], clipped["address"], clipped["frame_counter"]) == (
        True,
        "00112233",
        17,
    )

    (packet,) = decode(real_data / "packets/lorawan_sf7.mat", sample_rate_hz=2e6)
    assert packet["payload_hex"].startswith("4032085f01002100028a")
    assert packet["payload_hex"].endswith("5c324d92") and len(packet["payload"]) == 64
    assert (packet["crc_ok"], packet["address"], packet["frame_counter"]) == (True, "015F0832", 33)


def test_real_packets_without_crc(real_data):
    packets = list(decode(real_data / "packets/presliced", sample_rate_hz=1e6))
    actual = [(p["payload_hex"], p["coding_rate"], p["crc_ok"], p["sync_word"]) for p in packets]
    assert actual == [("1234567812345678", "4/8", None, 0)] * 6


def test_real_capture_with_ldro_and_a_truncated_packet(real_data):
    whole, truncated = decode(real_data / "capture/two_packets_2400k.cu8", sample_rate_hz=2.4e6)
    assert whole["payload_hex"].startswith("5a99566a55555555")
    assert whole["payload_hex"].endswith("a6552cbf") and len(whole["payload"]) == 128
    assert (whole["crc_ok"], whole["ldro"], whole["reason"]) == (True, True, None)
    assert (truncated["payload_length"], truncated["crc_ok"]) == (128, False)
    assert truncated["reason"]


@pytest.mark.parametrize(("directory", "length"), [("wired", 23), ("wired_late", 24)])
def test_real_stored_headers(real_data, directory, length):
    files = sorted((real_data / "heltec" / directory).glob("*/*"))[::10]
    headers = [(p["payload_length"], p["coding_rate"], p["address"]) for p in decode(files)]
    assert headers == [(length, "4/5", None)] * len(files)
