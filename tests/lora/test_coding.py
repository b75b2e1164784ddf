"""Channel coding against lora-phy's encoder, the data sheet, and exhaustive decoding."""

import itertools

import numpy as np
import pytest
from helpers.lora_packets import count_data_sheet_symbols, encode_reference
from hypothesis import given, settings
from hypothesis import strategies as st

from chirpmark.lora.block_decoder import decode_blocks
from chirpmark.lora.coding import PhyHeader, encode_blocks, encode_frame, parse_phy_header
from chirpmark.lora.frame import decode_stored_frame

PAYLOADS = st.integers(1, 255).flatmap(lambda length: st.binary(min_size=length, max_size=length))
CODEWORD_BITS = st.integers(5, 8)


def create_metrics(symbols, sf, nats=20.0):
    metrics = np.full((len(symbols), 2**sf), -nats, np.float32)
    metrics[np.arange(len(symbols)), symbols] = nats
    return metrics


@settings(max_examples=60)
@given(PAYLOADS, st.integers(7, 12), CODEWORD_BITS, st.booleans(), st.booleans(), st.booleans())
def test_frames_match_lora_phy(payload, sf, codeword_bits, ldro, crc, explicit):
    expected = encode_reference(payload, sf, codeword_bits, ldro, crc, explicit)
    header = PhyHeader(len(payload), codeword_bits, crc, explicit)

    actual = encode_frame(payload, header, sf, ldro)
    frame = decode_stored_frame(create_metrics(expected, sf), 125e3, None if explicit else header)

    # The last block ends in padding, whose value is arbitrary.
    compared = len(expected) - (codeword_bits if len(expected) > 8 else 8)
    assert len(actual) == len(expected)
    assert tuple(actual[:compared]) == expected[:compared]
    assert (frame.header, frame.payload, frame.crc_ok) == (header, payload, crc or None)
    assert tuple(frame.symbols) == expected
    assert decode_stored_frame(create_metrics(actual, sf), 125e3, header).payload == payload


@given(st.binary(max_size=255), st.sampled_from([5, 6]), CODEWORD_BITS, st.booleans())
def test_sf5_and_sf6_frames_have_the_sx126x_length(payload, sf, codeword_bits, crc):
    symbols = encode_frame(payload, PhyHeader(len(payload), codeword_bits, crc), sf, ldro=False)
    assert len(symbols) == count_data_sheet_symbols(len(payload), sf, codeword_bits, crc=crc)
    assert decode_stored_frame(create_metrics(symbols, sf), 125e3).payload == payload


@settings(max_examples=200)
@given(st.lists(st.integers(0, 15), min_size=5, max_size=10))
def test_phy_header_parser_accepts_only_what_encodes_back(nibbles):
    header = parse_phy_header(nibbles)
    assert header is None or header.encode_nibbles() == nibbles[:5]


def test_phy_header_checksum_detects_every_single_bit_error():
    nibbles = PhyHeader(23).encode_nibbles()
    assert parse_phy_header(nibbles) == PhyHeader(23)
    for index, bit in itertools.product(range(5), range(4)):
        corrupt = [nibble ^ (1 << bit) * (i == index) for i, nibble in enumerate(nibbles)]
        assert parse_phy_header(corrupt) is None


@pytest.mark.parametrize("codeword_bits", [5, 6, 7, 8])
def test_block_decoder_is_close_to_exhaustive_maximum_likelihood(codeword_bits):
    sf, trials, rng = 3, 200, np.random.default_rng(0)
    messages = np.array(list(itertools.product(range(16), repeat=sf)))
    codebook = encode_blocks(messages.ravel(), sf, sf, codeword_bits).reshape(len(messages), -1)
    transmitted = codebook[rng.integers(len(codebook), size=trials)].ravel()
    metrics = create_metrics(transmitted, sf, 1.0) + rng.normal(size=(len(transmitted), 2**sf))
    metrics = metrics.astype(np.float32)

    actual = decode_blocks(metrics, sf, codeword_bits).symbols.reshape(trials, -1)

    scores = metrics.reshape(trials, codeword_bits, -1)[:, np.arange(codeword_bits), codebook]
    expected = codebook[scores.sum(axis=2).argmax(axis=1)]
    assert (metrics.argmax(axis=1) != transmitted).mean() > 0.2
    assert (actual == expected).all(axis=1).mean() >= 0.99


def test_one_erased_symbol_per_block_is_recovered_at_rate_4_5():
    payload = bytes(range(40))
    metrics = create_metrics(encode_reference(payload, 8), 8)
    metrics[10::5] = 0
    frame = decode_stored_frame(metrics, 125e3)
    assert (frame.payload, frame.crc_ok) == (payload, True)


def test_truncated_frame_has_its_leading_bytes_and_no_valid_crc():
    payload = bytes(range(40))
    frame = decode_stored_frame(create_metrics(encode_reference(payload, 8)[:30], 8), 125e3)
    assert (frame.is_truncated, frame.crc_ok, frame.payload) == (True, False, payload[:16])
