import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chirpmark.extraction.cfo_clusters import find_clusters
from chirpmark.io.burst_file import BURST_DTYPE

PACKET_COUNT = 60
IS_SECOND_DEVICE = np.arange(PACKET_COUNT) % 3 == 0


def cluster_offsets(cfo_hz, recording=0, jitter_hz=10.0, seed=0):
    table = np.zeros(PACKET_COUNT, BURST_DTYPE)
    jitter = np.random.default_rng(seed).normal(0, jitter_hz, PACKET_COUNT)
    table["cfo_hz"] = table["offset_hz"] = cfo_hz + jitter
    return table, find_clusters(table, np.zeros(PACKET_COUNT, int) + recording)


@given(st.floats(-60e3, 60e3), st.floats(1, 60), st.integers(0, 1000))
def test_one_transmitter_warming_up(cfo_hz, jitter_hz, seed):
    warm_up_hz = 300 * np.exp(-np.arange(PACKET_COUNT) / 10)
    assert not cluster_offsets(cfo_hz + warm_up_hz, jitter_hz=jitter_hz, seed=seed)[1]


def test_one_transmitter_on_another_day():
    day = np.arange(PACKET_COUNT) // 30
    assert not cluster_offsets(700.0 * day, day)[1]


@pytest.mark.parametrize("step_hz", [200e3, 125e3])
def test_one_transmitter_hopping(step_hz):
    channel_hz = step_hz * np.random.default_rng(0).integers(-3, 4, PACKET_COUNT)
    assert not cluster_offsets(-17e3 + channel_hz * (1 - 20e-6))[1]


@given(st.floats(-45e3, 45e3), st.floats(300, 40e3))
def test_cfo_ranges_separate_two_transmitters(cfo_hz, separation_hz):
    table, (largest, other) = cluster_offsets(cfo_hz + separation_hz * IS_SECOND_DEVICE)
    assert (largest.count, other.count) == (40, 20)
    assert np.array_equal(largest.cfo_range.contains(table["cfo_hz"]), ~IS_SECOND_DEVICE)
    assert np.array_equal(other.cfo_range.contains(table["cfo_hz"]), IS_SECOND_DEVICE)


def test_second_transmitter_among_hopping_packets():
    channel_hz = 200e3 * np.random.default_rng(0).integers(-3, 4, PACKET_COUNT)
    table, (largest, _) = cluster_offsets(channel_hz + 5000.0 * IS_SECOND_DEVICE)
    assert np.array_equal(largest.cfo_range.contains(table["cfo_hz"]), ~IS_SECOND_DEVICE)


@pytest.mark.parametrize(
    "channels_hz",
    [(-437.5e3, -97.5e3, 485e3), (-437.5e3, 485e3), (0, 340e3), (0, 203.7e3, 411.1e3)],
)
def test_one_transmitter_on_irregular_channels(channels_hz):
    assert not cluster_offsets(4000 + np.resize(channels_hz, PACKET_COUNT))[1]


def test_second_transmitter_on_another_channel():
    assert len(cluster_offsets(205e3 * IS_SECOND_DEVICE)[1]) == 2


def test_clusters_show_the_measured_cfo():
    table, (largest, other) = cluster_offsets(60e3 - 9e3 * IS_SECOND_DEVICE)
    assert [largest.median_hz, other.median_hz] == pytest.approx([60e3, 51e3], abs=10)
    assert largest.cfo_range.low_hz < 60e3 < largest.cfo_range.high_hz
    assert np.array_equal(other.cfo_range.contains(table["cfo_hz"]), IS_SECOND_DEVICE)
