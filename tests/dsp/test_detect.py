"""Packet detection, on simulated recordings and on real captures."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers.detection_trials import (
    count_detections,
    find_false_alarms,
    get_limit_db,
    is_synchronized,
    simulate_trial,
)
from helpers.packets import (
    PacketSpec,
    generate_interference,
    quantize_samples,
    synthesize_recording,
    synthesize_waveform,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from chirpmark.core.errors import ChirpmarkError
from chirpmark.dsp.detect import find_packets
from chirpmark.dsp.detect.stream import PacketDetector

RATE_HZ = 1e6
SYMBOL_SAMPLES = 1024
SF7 = {"sf": 7, "bandwidth_hz": 125e3}
DEFAULT_SPEC = PacketSpec(5000.3, offset_hz=7300.0)


def detect_packets(samples, rate_hz=RATE_HZ, **options):
    return list(find_packets([samples], rate_hz, **options))


def assert_matches(detections, packets, rate_hz=RATE_HZ, flags=()):
    packets = sorted(packets, key=lambda spec: spec.start_sample)
    assert [(p.sf, p.bandwidth_hz, p.n_upchirps, p.flags) for p in detections] == [
        (spec.sf, spec.bandwidth_hz, spec.n_upchirps, flags) for spec in packets
    ]
    for packet, spec in zip(detections, packets, strict=True):
        assert abs(packet.start_sample - spec.start_sample) < rate_hz / spec.bandwidth_hz / 2
        assert abs(packet.offset_hz - spec.offset_hz) < spec.bandwidth_hz / 2**spec.sf / 4


def assert_detected(packets, rate_hz=RATE_HZ, flags=(), **options):
    detections = detect_packets(synthesize_recording(packets, rate_hz), rate_hz, **options)
    assert_matches(detections, packets, rate_hz, flags)
    return detections


def assert_damaged(samples, flag):
    detections = detect_packets(samples, **SF7)
    assert [(p.flags, p.samples) for p in detections] == [((flag,), None)]


def compute_error_db(burst, reference):
    """Return the relative error power after a least-squares fit of gain and phase."""
    fitted = reference * np.vdot(reference, burst) / np.vdot(reference, reference)
    return 20 * np.log10(np.linalg.norm(burst - fitted) / np.linalg.norm(fitted))


def read_cu8(path):
    return ((np.fromfile(path, np.uint8).astype(np.float32) - 127.5) / 127.5).view(np.complex64)


@pytest.fixture(scope="module")
def capture(real_data):
    return read_cu8(real_data / "capture" / "two_packets_2400k.cu8")


class TestRealCapture:
    def test_detects_both_packets_given_only_sample_rate(self, capture):
        detections = detect_packets(capture, 2.4e6, clip_level=1.0)
        assert [(p.sf, p.bandwidth_hz, p.n_upchirps, p.flags) for p in detections] == [
            (11, 500e3, 20, ())
        ] * 2
        assert [p.start_sample for p in detections] == pytest.approx([91_811, 2_086_365], abs=5)
        assert [p.offset_hz for p in detections] == pytest.approx([-18_113, -17_991], abs=100)

    def test_burst_is_invariant_to_sample_rate_and_center_frequency(self, capture):
        head = capture[:450_000] - capture[:80_000].mean()
        shifted = head * np.exp(2j * np.pi * 150e3 / 2.4e6 * np.arange(len(head)))
        options = {"sf": 11, "bandwidth_hz": 500e3}
        (first,) = detect_packets(head, 2.4e6, **options)
        (second,) = detect_packets(resample_poly(shifted, 64, 75), 2.048e6, **options)
        assert second.offset_hz - first.offset_hz == pytest.approx(150e3, abs=2)
        assert compute_error_db(second.samples, first.samples) < -35


class TestRealPackets:
    @pytest.mark.parametrize("index", range(6))
    def test_presliced_packet_is_usable(self, real_data, index):
        samples = np.fromfile(real_data / f"packets/presliced/packet_{index}.cf32", np.complex64)
        (packet,) = detect_packets(samples)
        assert (packet.sf, packet.n_upchirps, packet.flags) == (7, 8, ())
        assert -10 < packet.start_sample < 0

    def test_back_to_back_packet_is_usable(self, real_data):
        samples = read_cu8(real_data / "packets/back_to_back_433M_2400k.cu8")
        detections = detect_packets(samples, 2.4e6, clip_level=1.0)
        assert [(p.sf, p.n_upchirps, p.flags) for p in detections] == [(11, 20, ())]


class TestSensitivity:
    @pytest.mark.parametrize(
        ("sf", "count"), [(5, 32), (6, 32), (7, 48), (8, 16), (9, 16), (10, 8), (11, 4), (12, 4)]
    )
    def test_synchronizes_at_data_sheet_limit(self, sf, count):
        given_count, search_count = count_detections(sf, get_limit_db(sf), count, [600e3])
        assert given_count >= 0.95 * count
        assert search_count >= 0.9 * count

    @pytest.mark.parametrize("seed", range(16))
    def test_synchronizes_every_bandwidth_and_format(self, seed):
        assert is_synchronized(*simulate_trial(7, 0, seed), is_search=True)

    @pytest.mark.parametrize("gain", [0.1, 10, 0])
    def test_weak_packet_after_gain_change(self, gain):
        spec = PacketSpec(50_000.0, snr_db=-3)
        samples = synthesize_recording([spec], RATE_HZ)
        samples[10_000:40_000] *= gain
        assert_matches(detect_packets(samples), [spec])

    def test_weak_packet_after_strong_packet(self):
        assert_detected(
            [PacketSpec(2000.0, snr_db=55, payload=30), PacketSpec(50_000.0, snr_db=-3)]
        )

    def test_weak_packet_beside_strong_adjacent_channel(self):
        strong = PacketSpec(2000.0, snr_db=28, payload=30)
        assert_detected([strong, PacketSpec(12_345.6, offset_hz=2e5, snr_db=0)])


class TestDetection:
    @pytest.mark.parametrize("bandwidth_hz", [62.5e3, 125e3, 250e3, 500e3])
    @pytest.mark.parametrize("sf", range(5, 13))
    def test_search_reports_only_true_settings_at_high_snr(self, sf, bandwidth_hz):
        start = 2.3 * 2**sf * 600e3 / bandwidth_hz
        assert_detected([PacketSpec(start, sf, bandwidth_hz, 21e3, snr_db=60, payload=6)], 600e3)

    @pytest.mark.parametrize("sf", [5, 6])
    def test_no_false_alarm_in_long_random_payloads(self, sf):
        packets = [
            PacketSpec(
                2**sf * (20.3 + 860.1 * i), sf, snr_db=3 + i % 12, n_upchirps=12, payload=400
            )
            for i in range(60)
        ]
        assert_detected(packets, 250e3, sf=sf, bandwidth_hz=125e3)

    def test_search_reports_no_same_slope_alias_at_low_snr(self):
        packets = [PacketSpec(5000 + 24_321.7 * i, snr_db=-6, payload=4) for i in range(60)]
        detections = detect_packets(synthesize_recording(packets, RATE_HZ))
        assert [(p.sf, p.bandwidth_hz) for p in detections] == [(7, 125e3)] * 60

    @pytest.mark.parametrize(
        ("named_hz", "exact_hz", "rate_hz"),
        [
            (7.8e3, 7812.5, 48e3),
            (41.7e3, 125e3 / 3, 125e3),
            (203e3, 203_125, 1e6),
            (1600e3, 1625e3, 4e6),
        ],
    )
    @pytest.mark.parametrize("sf", [5, 10])
    def test_detects_data_sheet_bandwidth(self, sf, named_hz, exact_hz, rate_hz):
        spec = PacketSpec(3.3 * 2**sf * rate_hz / exact_hz, sf, exact_hz, 0.1 * rate_hz, payload=4)
        assert_detected([spec], rate_hz, bandwidth_hz=named_hz)

    @pytest.mark.parametrize("rate_hz", [250e3, 256e3, 275e3])
    @pytest.mark.parametrize(("sf", "n_upchirps"), [(5, 16), (7, 16), (8, 40), (10, 16)])
    def test_long_preamble_near_one_sample_per_chip(self, rate_hz, sf, n_upchirps):
        spec = PacketSpec(7.6 * 2**sf, sf, 250e3, -45_903, 30, n_upchirps, 0x00, ppm=-39)
        assert_detected([spec], rate_hz)

    def test_no_false_alarm_in_noise_tones_and_fsk(self):
        assert find_false_alarms(250e3, 30) == []
        assert find_false_alarms(2.4e6, 2) == []

    @pytest.mark.parametrize("seed", [43, 47])
    def test_no_false_alarm_in_symbol_periodic_fsk(self, seed):
        assert (
            detect_packets(
                generate_interference(2.4e6, 2.4e6, seed=seed), 2.4e6, sf=8, bandwidth_hz=250e3
            )
            == []
        )

    @pytest.mark.parametrize("rate_hz", [125e3, 128e3, 132e3, 200e3, 994_065, 2.048e6, 2.4e6, 1e7])
    @pytest.mark.parametrize("sync_word", [0x00, 0x12])
    def test_detects_at_any_sample_rate(self, rate_hz, sync_word):
        packets = [
            PacketSpec(
                (0.005 + 0.05031 * i) * rate_hz, offset_hz=hz, sync_word=sync_word, payload=4
            )
            for i, hz in enumerate((-27e3, -9e3, 2e3, 30e3))
        ]
        assert_detected(packets, rate_hz, **SF7)

    @given(
        start=st.floats(4000, 6000),
        n_upchirps=st.sampled_from([6, 8, 12, 20]),
        sync_word=st.sampled_from([0x00, 0x01, 0x10, 0x12, 0x34, 0xFF]),
        carrier_s=st.sampled_from([0, 3e-4, 3e-3]),
    )
    def test_start_sample_for_any_preamble_length_and_sync_word(self, start, **preamble):
        assert_detected([replace(DEFAULT_SPEC, start_sample=start, **preamble)], n_symbols=6, **SF7)

    @given(offset_hz=st.floats(-1.1e6, 1.1e6), snr_db=st.floats(0, 30))
    def test_detects_any_carrier_with_dc_offset(self, offset_hz, snr_db):
        spec = PacketSpec(9000.5, offset_hz=offset_hz, snr_db=snr_db)
        detections = detect_packets(
            synthesize_recording([spec], 2.4e6) + np.complex64(0.3 - 0.2j), 2.4e6, **SF7
        )
        assert_matches(detections, [spec], 2.4e6)
        # The estimate's standard deviation is about 0.5 dB.
        assert detections[0].snr_db == pytest.approx(snr_db, abs=2.5)

    def test_detects_noiseless_packet_at_sample_zero(self):
        spec = PacketSpec(0.0, snr_db=200)
        assert_matches(
            detect_packets(synthesize_recording([spec], RATE_HZ, noise_rms=1e-10), **SF7), [spec]
        )

    def test_detects_frequency_hopping_with_varying_sf(self):
        packets, start = [], 3000.0
        for sf, channel_hz in ((7, -2e5), (10, 0.0), (8, 2e5), (9, -2e5), (7, 2e5)):
            packets.append(PacketSpec(start, sf, offset_hz=channel_hz + 4100, payload=8))
            start = packets[-1].end_sample(RATE_HZ) + 5000.7
        assert_detected(packets)

    def test_detects_eight_concurrent_channels(self):
        factors = (7, 9, 12, 7, 8, 11, 10, 8)
        packets = [
            PacketSpec(9000 + 1711.3 * i, sf, offset_hz=(i - 3.5) * 2e5, snr_db=3 * i, payload=3)
            for i, sf in enumerate(factors)
        ]
        assert_detected(packets, 2.4e6)

    def test_separates_channels_with_tones_one_bandwidth_apart(self):
        assert_detected(
            [
                DEFAULT_SPEC,
                PacketSpec(DEFAULT_SPEC.start_sample + 4.6 * SYMBOL_SAMPLES, offset_hz=207.3e3),
            ],
            **SF7,
        )

    @pytest.mark.parametrize("gap_symbols", [0.2, 0.7, 1.4, 2.5])
    def test_detects_back_to_back_packets(self, gap_symbols):
        start = DEFAULT_SPEC.end_sample(RATE_HZ) + gap_symbols * SYMBOL_SAMPLES
        assert_detected([DEFAULT_SPEC, PacketSpec(start, offset_hz=6100)], **SF7)

    def test_previous_packets_last_symbol_is_not_a_sample_loss(self):
        previous = replace(DEFAULT_SPEC, payload=(90, 3, 55, 41, 77, 9))
        start = previous.end_sample(RATE_HZ) + 1.4 * SYMBOL_SAMPLES
        following = replace(DEFAULT_SPEC, start_sample=start, carrier_s=0.7e-3)
        assert_detected([previous, following], **SF7)

    @pytest.mark.parametrize("value", [0, 17])
    def test_ignores_repeated_payload_symbols(self, value):
        assert_detected(
            [replace(DEFAULT_SPEC, payload=(90, 3, 55, *[value] * 12, 41, 9, 77))], **SF7
        )

    @pytest.mark.parametrize("offset_hz", [3e3, -40e3, 230e3])
    def test_suppresses_iq_image(self, offset_hz):
        spec = replace(DEFAULT_SPEC, offset_hz=offset_hz, snr_db=60)
        samples = synthesize_recording([spec], RATE_HZ)
        assert_matches(detect_packets(samples + np.float32(0.03) * samples.conj()), [spec])

    def test_filters_by_channels_hz(self):
        packets = [
            PacketSpec(5000 + 300 * i, offset_hz=hz) for i, hz in enumerate((-3e5, 2e4, 3e5))
        ]
        detections = detect_packets(
            synthesize_recording(packets, RATE_HZ), channels_hz=[0.0, 3e5], **SF7
        )
        assert_matches(detections, packets[1:])


class TestFlags:
    @pytest.mark.parametrize(
        "impairments",
        [
            {"ramp_s": 4e-5, "settle_hz": 5e3, "snr_db": 45},
            {"ramp_s": 1e-5, "settle_hz": -400, "settle_s": 2e-3, "carrier_s": 1e-4},
            {"snr_db": 90},
            {"sf": 12, "ppm": 50, "n_upchirps": 20, "snr_db": 40, "payload": 2},
            {"sf": 12, "ppm": -50, "snr_db": 0, "payload": 2},
        ],
    )
    def test_hardware_impairments_set_no_flag(self, impairments):
        spec = replace(DEFAULT_SPEC, **impairments)
        assert_detected([spec], 250e3, sf=spec.sf, bandwidth_hz=125e3)

    def test_multipath_sets_no_flag(self):
        samples = synthesize_recording([DEFAULT_SPEC], RATE_HZ)
        assert_matches(
            detect_packets(samples + np.complex64(0.5j) * np.roll(samples, 2), **SF7),
            [DEFAULT_SPEC],
        )

    def test_downlink_is_flagged_inverted(self):
        spec = replace(DEFAULT_SPEC, inverted=True)
        assert_detected([spec], flags=("inverted",))

    def test_swapped_iq_is_flagged_inverted_with_same_burst(self):
        samples = synthesize_recording([DEFAULT_SPEC], RATE_HZ)
        detections = detect_packets(samples.imag + 1j * samples.real, **SF7)
        assert_matches(
            detections,
            [replace(DEFAULT_SPEC, offset_hz=-DEFAULT_SPEC.offset_hz)],
            flags=("inverted",),
        )
        assert (
            compute_error_db(detections[0].samples, detect_packets(samples, **SF7)[0].samples) < -50
        )

    @pytest.mark.parametrize(
        ("peak", "flags"), [(0.95, ()), (1.2, ("clipped",)), (5, ("clipped",))]
    )
    def test_clipping_is_flagged_and_harmonics_suppressed(self, peak, flags):
        spec = replace(DEFAULT_SPEC, offset_hz=110e3, snr_db=45)
        samples = synthesize_recording([spec], RATE_HZ)
        samples = quantize_samples(samples * (peak / np.abs(samples).max()), "cu8")
        assert_matches(detect_packets(samples, clip_level=1.0), [spec], flags=flags)

    @pytest.mark.parametrize("sf", [7, 9])
    def test_collision_is_flagged_overlapped(self, sf):
        assert_detected(
            [DEFAULT_SPEC, PacketSpec(7400.8, sf, offset_hz=-4e3, snr_db=18)], flags=("overlapped",)
        )

    def test_in_band_tone_is_flagged_overlapped(self):
        samples = synthesize_recording([DEFAULT_SPEC], RATE_HZ)
        samples += 0.04 * np.exp(2j * np.pi * 0.03 * np.arange(len(samples)))
        assert_matches(detect_packets(samples, **SF7), [DEFAULT_SPEC], flags=("overlapped",))

    def test_short_preamble_is_not_padded(self):
        (packet,) = assert_detected([replace(DEFAULT_SPEC, n_upchirps=6)], flags=("short",), **SF7)
        assert packet.samples is None

    @pytest.mark.parametrize("symbols", [4.5, 7.9, 9.5])
    def test_truncated_end_is_flagged_cut(self, symbols):
        assert_damaged(
            synthesize_recording(
                [DEFAULT_SPEC], RATE_HZ, DEFAULT_SPEC.start_sample + symbols * SYMBOL_SAMPLES
            ),
            "cut",
        )

    @pytest.mark.parametrize("symbols", [0.1, 0.9, 3.5])
    def test_truncated_start_is_flagged_cut(self, symbols):
        spec = replace(DEFAULT_SPEC, start_sample=-symbols * SYMBOL_SAMPLES, n_upchirps=12)
        assert_damaged(synthesize_recording([spec], RATE_HZ), "cut")

    @pytest.mark.parametrize(("missing_chips", "flags"), [(0.3, ()), (1.8, ()), (2.3, ("cut",))])
    def test_up_to_two_missing_chips_are_tolerated(self, missing_chips, flags):
        assert_detected([replace(DEFAULT_SPEC, start_sample=-8 * missing_chips)], flags=flags)

    def test_truncated_payload_sets_no_flag(self):
        samples = synthesize_recording(
            [DEFAULT_SPEC], RATE_HZ, DEFAULT_SPEC.start_sample + 13 * SYMBOL_SAMPLES
        )
        assert_matches(detect_packets(samples, **SF7), [DEFAULT_SPEC])

    @pytest.mark.parametrize("position_symbols", [1.5, 3.2, 4.6, 6.5])
    @pytest.mark.parametrize("count", [12, 100, 500, 1300])
    def test_deleted_samples_are_flagged_dropped(self, position_symbols, count):
        index = int(DEFAULT_SPEC.start_sample + position_symbols * SYMBOL_SAMPLES)
        assert_damaged(
            np.delete(synthesize_recording([DEFAULT_SPEC], RATE_HZ), slice(index, index + count)),
            "dropped",
        )

    @pytest.mark.parametrize(
        ("fill_value", "count"), [(0, 300), (np.nan, 1), (np.inf, 50), (3e38, 2)]
    )
    def test_invalid_samples_affect_only_their_packet(self, fill_value, count):
        later = PacketSpec(50_000.0)
        samples = synthesize_recording([DEFAULT_SPEC, later], RATE_HZ)
        samples[9000 : 9000 + count] = samples[40_000:49_000] = fill_value
        first, second = detect_packets(samples, **SF7)
        assert (first.flags, first.samples) == (("dropped",), None)
        assert_matches([second], [later])
        assert np.isfinite(second.samples).all()


class TestBurstSamples:
    @pytest.mark.parametrize(
        ("rate_hz", "offset_hz"), [(1e6, 0.0), (2.048e6, -31e3), (2.4e6, 640e3), (1e7, -3e6)]
    )
    def test_burst_matches_transmitted_waveform(self, rate_hz, offset_hz):
        spec = PacketSpec(0.00437 * rate_hz + 0.41, offset_hz=offset_hz, snr_db=80, ramp_s=2e-5)
        (packet,) = detect_packets(
            synthesize_recording([spec], rate_hz) + np.complex64(5 + 2j), rate_hz, **SF7
        )
        positions = spec.start_sample + np.arange(8 * SYMBOL_SAMPLES) * rate_hz / 1e6
        assert packet.samples.dtype == np.complex64
        assert compute_error_db(packet.samples, synthesize_waveform(spec, positions, rate_hz)) < -40

    @pytest.mark.parametrize("rate_hz", [1e6, 2.4e6])
    @pytest.mark.parametrize("bandwidths", [-3, -0.75, 0.75, 3])
    def test_passband_is_flat_to_three_bandwidths(self, rate_hz, bandwidths):
        samples, spur_hz = (
            synthesize_recording([DEFAULT_SPEC], rate_hz, noise_rms=1e-3),
            bandwidths * 125e3,
        )
        (baseline,) = detect_packets(samples, rate_hz, **SF7)
        cycles = (baseline.offset_hz + spur_hz) / rate_hz * np.arange(len(samples))
        (packet,) = detect_packets(samples + 1e-4 * np.exp(2j * np.pi * cycles), rate_hz, **SF7)
        spectrum = np.fft.fft(packet.samples - baseline.samples, norm="forward")
        assert abs(spectrum[round(spur_hz / 1e6 * len(spectrum))]) == pytest.approx(1e-4, rel=0.01)

    def test_stopband_tone_does_not_alias(self):
        samples = synthesize_recording([DEFAULT_SPEC], 2.4e6)
        tone = np.exp(2j * np.pi * 0.7e6 / 2.4e6 * np.arange(len(samples))) * 0.1
        (baseline,), (packet,) = (
            detect_packets(x, 2.4e6, **SF7) for x in (samples, samples + tone)
        )
        spectrum = np.abs(np.fft.fft(packet.samples - baseline.samples, norm="forward"))
        folded_hz = 0.7e6 - baseline.offset_hz - 1e6
        assert spectrum[round(folded_hz / 1e6 * len(spectrum))] < 0.1 * 1e-4


@pytest.fixture(scope="module")
def multi_packet_recording():
    packets = [
        PacketSpec(2000.2, 9, offset_hz=-2e5, snr_db=0, payload=4),
        PacketSpec(9000.7, 7, offset_hz=2e5, inverted=True),
        PacketSpec(61_000.1, 8, 250e3, 2e5, snr_db=30),
        PacketSpec(95_000.9, 7, offset_hz=-2e5, snr_db=-3),
    ]
    samples = synthesize_recording(packets, RATE_HZ)
    return samples, detect_packets(samples)


class TestStream:
    @given(cuts=st.lists(st.integers(0, 130_000), max_size=30))
    def test_result_is_independent_of_chunking(self, multi_packet_recording, cuts):
        samples, unchunked = multi_packet_recording
        detections = list(find_packets(np.split(samples, sorted(cuts)), RATE_HZ))
        assert len(detections) == len(unchunked) == 4
        for packet, expected in zip(detections, unchunked, strict=True):
            assert replace(packet, samples=None) == replace(expected, samples=None)
            np.testing.assert_array_equal(packet.samples, expected.samples)

    @pytest.mark.parametrize("rate_hz", [125e3, 250e3])
    def test_small_chunks_lose_no_weak_packet(self, rate_hz):
        spacing = 0.0312345 * rate_hz
        packets = [
            PacketSpec((i + 0.3) * spacing, offset_hz=6e3, snr_db=-4, payload=4) for i in range(60)
        ]
        samples = synthesize_recording(packets, rate_hz)
        expected = [replace(p, samples=None) for p in detect_packets(samples, rate_hz, **SF7)]
        actual = find_packets(np.array_split(samples, 1000), rate_hz, **SF7)
        assert [replace(p, samples=None) for p in actual] == expected
        assert len(expected) >= 57

    @pytest.mark.parametrize("read_ahead", [False, True])
    def test_buffer_holds_each_packet_and_retained_samples(
        self, multi_packet_recording, read_ahead, monkeypatch
    ):
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        samples, unchunked = multi_packet_recording
        samples = np.tile(samples, 3)
        detector, starts = PacketDetector(RATE_HZ, n_symbols=0), []
        detector.is_next_chunk_ready = lambda: read_ahead
        for packets in detector.process_chunks(np.array_split(samples, 5)):
            starts += [packet.start_sample for packet in packets]
            assert detector.buffer.begin <= min(
                [*starts[4:5], *(p.start_sample for p in packets), np.inf]
            )
            detector.retain_from_sample = min(starts[4:5], default=np.inf)
        assert detector.is_finished
        assert starts[:4] == [packet.start_sample for packet in unchunked]
        assert len(starts) == 12
        retained = detector.buffer.get_samples(starts[4], len(samples))
        np.testing.assert_array_equal(retained, samples[int(starts[4]) :])

    @pytest.mark.parametrize("options", [SF7, {}])
    def test_latency_is_under_10_ms_after_packet_end(self, options):
        spec = replace(DEFAULT_SPEC, payload=8)
        chunks = iter(np.split(synthesize_recording([spec], RATE_HZ, 100_000), 200))
        assert_matches([next(find_packets(chunks, RATE_HZ, **options))], [spec])
        assert 100_000 - sum(map(len, chunks)) < spec.end_sample(RATE_HZ) + 0.01 * RATE_HZ

    def test_memory_is_bounded(self):
        chunk = synthesize_recording([DEFAULT_SPEC], RATE_HZ, 500_000)
        detect_packets(chunk, **SF7)
        tracemalloc.start()
        try:
            count = sum(1 for _ in find_packets([chunk] * 60, RATE_HZ, **SF7))
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert count == 60
        assert peak_bytes < 8 * chunk.nbytes

    @pytest.mark.parametrize("value", [0, 1 + 1j, np.nan])
    @pytest.mark.parametrize("count", [0, 1, 100_000])
    def test_constant_input_yields_no_packet(self, value, count):
        assert detect_packets(np.full(count, value, np.complex64)) == []

    @pytest.mark.parametrize(
        ("rate_hz", "options", "parameter"),
        [
            (np.nan, {}, "sample_rate_hz"),
            (48e3, {}, "bandwidth_hz"),
            (1e6, {"sf": 13}, "sf"),
            (1e6, {"n_symbols": 0}, "n_symbols"),
            (1e6, {"channels_hz": [868.1e6]}, "channels_hz"),
            (250e6, {}, "sample_rate_hz"),
        ],
    )
    def test_invalid_parameters_raise_before_reading(self, rate_hz, options, parameter):
        with pytest.raises(ChirpmarkError, match=parameter):
            find_packets([], rate_hz, **options)

    def test_real_dtype_raises(self):
        with pytest.raises(ChirpmarkError, match="chunks"):
            detect_packets(np.zeros(100))
