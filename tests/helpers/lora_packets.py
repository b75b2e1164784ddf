"""Packets with known payloads, encoded by lora-phy and modulated without chirpmark's code."""

import math

import lora_phy
import numpy as np

from helpers.packets import PacketSpec, synthesize_recording

CARRIER_HZ = 868.1e6
# The demodulation limits in the SX127x and SX126x data sheets.
DATA_SHEET_SNR_DB = {sf: -7.5 - 2.5 * (sf - 7) for sf in range(7, 13)}


def count_data_sheet_symbols(length, sf, codeword_bits=5, ldro=False, crc=True, explicit=True):
    """Return the frame's symbols by the time-on-air formula of the SX126x data sheet."""
    bits = 8 * length + 16 * crc - 4 * sf + 20 * explicit + (8 if sf >= 7 else 0)
    return 8 + codeword_bits * math.ceil(max(bits, 0) / (4 * (sf - 2 * ldro)))


def encode_reference(payload, sf, codeword_bits=5, ldro=None, crc=True, explicit=True):
    """Return lora-phy's symbols. By default, LDRO is on from SF11, as at 125 kHz."""
    ldro = sf >= 11 if ldro is None else ldro
    # lora-phy derives LDRO from the symbol time, and pads each coding rate to the length of 4/8.
    bandwidth_hz = 1e3 if ldro else 1e6
    transmitter = lora_phy.LoRaTransmitter(
        sf,
        bandwidth_hz,
        2 * bandwidth_hz,
        has_header=explicit,
        coding_rate=codeword_bits - 4,
        enable_crc=crc,
    )
    count = count_data_sheet_symbols(len(payload), sf, codeword_bits, ldro, crc, explicit)
    return tuple(transmitter.encode(np.frombuffer(payload, np.uint8))[:count].tolist())


def create_uplink(rng, length=20):
    """Return a LoRaWAN uplink with a random DevAddr and body, and that DevAddr."""
    address = rng.bytes(4)
    return b"\x40" + address[::-1] + b"\x00" + rng.bytes(length - 6), address.hex().upper()


def create_packet_spec(symbols, start_sample, ppm=0.0, channel_hz=0.0, **fields):
    """Return a packet whose carrier and chip clock share a crystal error of `ppm`."""
    fields = {"sync_word": 0x34} | fields
    offset_hz = channel_hz + ppm * 1e-6 * CARRIER_HZ
    return PacketSpec(start_sample, payload=symbols, ppm=ppm, offset_hz=offset_hz, **fields)


def record_uplinks(count, sf, snr_db, sample_rate_hz, *, seed, max_ppm=10.0, ldro=None):
    """Return a recording of 20-byte uplinks at 125 kHz, with their payloads and `PacketSpec`s."""
    rng = np.random.default_rng(seed)
    symbol_samples = 2**sf * sample_rate_hz / 125e3
    payloads, specs, end = [], [], 0.0
    for _ in range(count):
        payloads.append(create_uplink(rng)[0])
        start = end + rng.uniform(8, 10) * symbol_samples
        symbols, ppm = encode_reference(payloads[-1], sf, ldro=ldro), rng.uniform(-max_ppm, max_ppm)
        specs.append(create_packet_spec(symbols, start, ppm, sf=sf, snr_db=snr_db))
        end = specs[-1].end_sample(sample_rate_hz)
    samples = synthesize_recording(specs, sample_rate_hz, end + 8 * symbol_samples, seed=seed)
    return samples, payloads, specs
