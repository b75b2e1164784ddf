"""Decoding error rates on simulated packets: `python benchmarks/decoding_errors.py [TABLE...]`.

The tables are `sensitivity`, `crc` and `noise`. The packets have 20 bytes, coding rate 4/5, a
bandwidth of 125 kHz and up to 10 ppm of crystal error, and are encoded by lora-phy. They have
no low-data-rate optimization, which softlora does not decode.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from decoding import create_softlora_decoder, decode_payloads

from chirpmark.extraction.decoding import decode

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.lora_packets import DATA_SHEET_SNR_DB, record_uplinks
from helpers.packets import PacketSpec, generate_interference

RATE_HZ = 250e3
MARGINS_DB = (2.5, 0.0, -1.0, -2.0, -3.0, -4.0, -5.0)


def iter_sensitivity_rows() -> Iterator[list[str]]:
    """Yield the percentages of packets that we and softlora decode, around the data sheet limit."""
    yield ["SF", "limit", "packets", *(f"{margin_db:+g} dB" for margin_db in MARGINS_DB)]
    for sf, limit_db in DATA_SHEET_SNR_DB.items():
        count, cells = (50 if sf < 10 else 20), []
        for index, margin_db in enumerate(MARGINS_DB):
            samples, payloads, specs = record_uplinks(
                count, sf, limit_db + margin_db, RATE_HZ, seed=100 * sf + index, ldro=False
            )
            ours = set(payloads).intersection(decode_payloads(samples, RATE_HZ, sf))
            theirs = set(payloads).intersection(decode_with_softlora(samples, specs))
            cells.append(f"{100 * len(ours) / count:.0f} / {100 * len(theirs) / count:.0f}")
        yield [str(sf), f"{limit_db:g} dB", str(count), *cells]


def decode_with_softlora(samples: np.ndarray, specs: list[PacketSpec]) -> Iterator[bytes]:
    """Give softlora its best case: each packet cut out of the recording, and both of its modes."""
    decoders = [create_softlora_decoder(specs[0].sf, RATE_HZ, mode) for mode in ("hard", "chase")]
    for spec in specs:
        margin = 3 * spec.symbol_samples(RATE_HZ)
        start, end = int(spec.start_sample - margin), int(spec.end_sample(RATE_HZ) + margin)
        packets = (decoder.decode(samples[start:end]) for decoder in decoders)
        yield next((bytes(packet.payload_bytes) for packet in packets if packet.crc_valid), b"")


def iter_crc_rows() -> Iterator[list[str]]:
    """Yield the errors that pass the CRC, among 10,000 marginal SF7 packets at each SNR."""
    columns = ["CRC fails", "CRC passes", "wrong last two bytes", "wrong earlier", "wrong address"]
    yield ["SNR", "packets", *columns]
    for snr_db in (-10, -11):
        counts = Counter[str]()
        for seed in range(50):
            samples, payloads, specs = record_uplinks(200, 7, snr_db, RATE_HZ, seed=seed)
            starts = np.array([spec.start_sample for spec in specs])
            settings = {"sample_rate_hz": RATE_HZ, "sf": 7, "bandwidth_hz": 125e3}
            for packet in decode(samples, samples_per_chip=None, **settings):
                expected = payloads[np.abs(starts - packet["start_sample"]).argmin()]
                counts["CRC passes" if packet["crc_ok"] else "CRC fails"] += 1
                address = expected[4:0:-1].hex().upper()
                counts["wrong address"] += packet["address"] not in (None, address)
                if packet["crc_ok"] and packet["payload"] != expected:
                    is_tail = packet["payload"][:-2] == expected[:-2]
                    counts["wrong last two bytes" if is_tail else "wrong earlier"] += 1
        yield [f"{snr_db} dB", "10,000", *(f"{counts[column]:,}" for column in columns)]


def iter_noise_rows() -> Iterator[list[str]]:
    """Yield the packets reported in noise, tones, FSK and OOK, with every setting searched."""
    rate_hz, seconds, count = 2.4e6, 5, 0
    for seed in range(60 // seconds):
        samples = generate_interference(rate_hz, seconds * rate_hz, seed=seed)
        count += len(list(decode(samples, sample_rate_hz=rate_hz)))
    yield ["recording", "packets reported"]
    yield ["60 s of noise and interference at 2.4 MS/s", str(count)]


TABLES = {"sensitivity": iter_sensitivity_rows, "crc": iter_crc_rows, "noise": iter_noise_rows}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        for index, row in enumerate(TABLES[name]()):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (index == 0), flush=True)
        print()
