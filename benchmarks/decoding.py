"""Decoding speed on simulated recordings, against softlora and against real time."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import softlora
from harness import Row, best_s, one_thread

from chirpmark.extraction.decoding import decode
from chirpmark.lora.network import SimulatedNetwork, iter_transmissions
from chirpmark.lora.network_samples import simulate_network

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.lora_packets import CARRIER_HZ, record_uplinks
from helpers.packets import encode_samples

PEER_RATE_HZ = 1e6
LIVE_RATE_HZ = 2.4e6
LIVE_SECONDS = 10


def iter_rows() -> Iterator[Row]:
    # softlora does not decode low-data-rate optimization.
    for sf, count in ((7, 40), (10, 8), (12, 2)):
        samples, payloads, _ = record_uplinks(count, sf, 0, PEER_RATE_HZ, seed=0, ldro=False)
        ours = partial(decode_payloads, samples, PEER_RATE_HZ, sf)
        if ours() != payloads:
            raise RuntimeError(f"Not all SF{sf} packets were decoded.")
        with one_thread():
            ours_s = best_s(ours)
            theirs_s = best_s(partial(create_softlora_decoder(sf, PEER_RATE_HZ).decode_iq, samples))
        work = f"find and decode {count} SF{sf} packets at 1 MS/s, settings given, one thread"
        yield Row(work, "softlora", ours_s, theirs_s, 5)

    for packet_rate_hz, goal in ((2, 15), (20, 6)):
        network = SimulatedNetwork(
            duration_s=LIVE_SECONDS,
            interval_s=20 / packet_rate_hz,
            spreading_factors=(7, 8, 9),
            snr_db=(0, 30),
        )
        expected = {packet.payload for packet in iter_transmissions(network)}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "network.cu8"
            with path.open("wb") as file:
                for chunk in simulate_network(network, LIVE_RATE_HZ):
                    encode_samples(chunk, "cu8").tofile(file)
            ours = partial(decode_payloads, path, LIVE_RATE_HZ, None)
            decoded_share = len(expected.intersection(ours())) / len(expected)
            ours_s = best_s(ours, budget_s=3, warm_up=False)
        work = (
            f"`decode` at 2.4 MS/s, settings searched, {packet_rate_hz} packets a second "
            f"({decoded_share:.0%} decoded)"
        )
        yield Row(work, "real time", ours_s, LIVE_SECONDS, goal)


def decode_payloads(source: np.ndarray | Path, rate_hz: float, sf: int | None) -> list[bytes]:
    """Return the payloads with a valid CRC. With `sf`, the bandwidth is given too."""
    settings = {"sf": sf, "bandwidth_hz": 125e3} if sf else {}
    packets = decode(source, sample_rate_hz=rate_hz, samples_per_chip=None, **settings)
    return [packet["payload"] for packet in packets if packet["crc_ok"]]


def create_softlora_decoder(sf: int, rate_hz: float, mode: str = "hard") -> softlora.LoRaDecoder:
    """softlora is also given the center frequency, from which it derives the clock error."""
    logging.getLogger("softlora").setLevel(logging.CRITICAL)
    settings = softlora.DecoderSettings(decode_mode=mode)
    return softlora.LoRaDecoder(sf, 125e3, rate_hz, CARRIER_HZ, sync_word=0x34, settings=settings)
