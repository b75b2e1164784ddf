"""LoRa channel coding: the PHY header, whitening, CRC, Hamming codes, interleaving, Gray mapping.

A frame is a sequence of blocks. A block holds `width` Hamming codewords of `codeword_bits` bits,
and is transmitted as `codeword_bits` symbols of `width` bits. Bit j of all its codewords forms the
block's word j, which the diagonal interleaver rotates by j bits into symbol j.

References
----------
J. Tapparel et al., "An Open-Source LoRa Physical Layer Prototype on GNU Radio", SPAWC 2020.
"""

import binascii
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.core.validation import require_int

FIRST_BLOCK_SYMBOLS = 8
"""The first block always has coding rate 4/8. It starts with the explicit header, if any."""
HEADER_NIBBLES = 5
MAX_PAYLOAD_BYTES = 255

_HEADER_CHECKSUM_MASKS = (0x12F, 0x257, 0x49A, 0x8E1, 0xF00)
_LDRO_SYMBOL_S = 16e-3


@dataclass(frozen=True)
class PhyHeader:
    """The frame parameters, whether transmitted (explicit) or agreed in advance (implicit).

    Parameters
    ----------
    payload_length : int
        Bytes, 0 to 255.
    codeword_bits : int, default=5
        The denominator of the coding rate, 5 to 8.
    has_crc : bool, default=True
    is_explicit : bool, default=True
    """

    payload_length: int
    codeword_bits: int = 5
    has_crc: bool = True
    is_explicit: bool = True

    def __post_init__(self) -> None:
        require_int("payload_length", self.payload_length, 0, MAX_PAYLOAD_BYTES)
        require_int("codeword_bits", self.codeword_bits, 5, 8)

    @property
    def coding_rate(self) -> str:
        return f"4/{self.codeword_bits}"

    @property
    def nibble_count(self) -> int:
        """Nibbles in the frame: header, payload and CRC."""
        return HEADER_NIBBLES * self.is_explicit + 2 * self.payload_length + 4 * self.has_crc

    def count_symbols(self, sf: int, ldro: bool) -> int:
        """Return the frame's length in symbols, with or without low-data-rate optimization."""
        remaining = max(self.nibble_count - get_first_block_width(sf), 0)
        return FIRST_BLOCK_SYMBOLS + self.codeword_bits * math.ceil(remaining / (sf - 2 * ldro))

    def encode_nibbles(self) -> list[int]:
        """Return the explicit header: 12 bits of fields, 3 zero bits and a 5-bit checksum."""
        fields = self.payload_length << 4 | (self.codeword_bits - 4) << 1 | self.has_crc
        parities = ((fields & mask).bit_count() & 1 for mask in _HEADER_CHECKSUM_MASKS)
        bits = fields << 8 | sum(parity << index for index, parity in enumerate(parities))
        return [bits >> shift & 15 for shift in (16, 12, 8, 4, 0)]


def parse_phy_header(nibbles: list[int]) -> PhyHeader | None:
    """Return the explicit header that starts `nibbles`, or None if it is invalid."""
    codeword_bits = 4 + (nibbles[2] >> 1)
    if not 5 <= codeword_bits <= 8:
        return None
    header = PhyHeader(nibbles[0] << 4 | nibbles[1], codeword_bits, bool(nibbles[2] & 1))
    return header if header.encode_nibbles() == nibbles[:HEADER_NIBBLES] else None


def get_first_block_width(sf: int) -> int:
    """Return the first block's bits per symbol. SX126x chips use all of them at SF5 and SF6."""
    return sf if sf < 7 else sf - 2


def is_ldro_recommended(sf: int, bandwidth_hz: float) -> bool:
    """Whether the data sheets call for low-data-rate optimization (LDRO): symbols over 16 ms."""
    return sf >= 7 and (1 << sf) / bandwidth_hz > _LDRO_SYMBOL_S


def compute_crc(payload: bytes) -> bytes:
    """Return the payload polynomial modulo x^16 + x^12 + x^5 + 1, low byte first.

    The payload is not multiplied by x^16 first, so its last two bytes are only XORed in.
    """
    return (binascii.crc_hqx(payload[:-2], 0) ^ int.from_bytes(payload[-2:])).to_bytes(2, "little")


def whiten_payload(payload: bytes) -> bytes:
    """XOR `payload` with the whitening sequence. The operation is its own inverse."""
    sequence = _generate_whitening_sequence()[: len(payload)]
    return (int.from_bytes(payload) ^ int.from_bytes(sequence)).to_bytes(len(payload))


@cache
def _generate_whitening_sequence() -> bytes:
    """Return the states of the LFSR x^8 + x^6 + x^5 + x^4 + 1, starting from all ones."""
    states = [0xFF]
    while len(states) < MAX_PAYLOAD_BYTES:
        states.append(states[-1] << 1 & 0xFF | (states[-1] & 0xB8).bit_count() & 1)
    return bytes(states)


def get_generator_masks(codeword_bits: int) -> tuple[int, ...]:
    """Return, for each codeword bit, the mask of the data bits whose parity it is."""
    parity_masks = (0b1111,) if codeword_bits == 5 else (0b0111, 0b1110, 0b1011, 0b1101)
    return (1, 2, 4, 8, *parity_masks)[:codeword_bits]


@cache
def build_symbol_table(sf: int, width: int) -> NDArray[np.int32]:
    """Return the cyclic shift that transmits each word: shape (index in block, 2^width).

    The word is rotated right by its index, Gray-decoded, scaled to `sf` bits, and incremented.
    """
    words, rotation = np.arange(1 << width), np.arange(FIRST_BLOCK_SYMBOLS)[:, None] % width
    values = (words >> rotation | words << (width - rotation)) & ((1 << width) - 1)
    for shift in (1, 2, 4, 8):
        values ^= values >> shift
    return np.asarray(((values << (sf - width)) + 1) % (1 << sf), np.int32)


def encode_blocks(nibbles: Array, sf: int, width: int, codeword_bits: int) -> NDArray[np.int32]:
    """Return the symbols of `nibbles`, which are padded with zeros to a multiple of `width`."""
    blocks = np.pad(nibbles, (0, -len(nibbles) % width)).reshape(-1, width, 1)
    bits = np.bitwise_count(blocks & get_generator_masks(codeword_bits)) & 1
    words = (1 << np.arange(width)) @ bits
    return np.asarray(build_symbol_table(sf, width)[np.arange(codeword_bits), words].ravel())


def encode_frame(payload: bytes, header: PhyHeader, sf: int, ldro: bool) -> NDArray[np.int32]:
    """Encode a payload as the symbols that follow the start-of-frame delimiter.

    Parameters
    ----------
    payload : bytes
        Of length `header.payload_length`.
    header : PhyHeader
    sf : int
        Spreading factor, 5 to 12.
    ldro : bool
        Low-data-rate optimization: every symbol carries `sf - 2` bits.

    Returns
    -------
    int32 ndarray, shape (header.count_symbols(sf, ldro),)
        Cyclic shifts in chips.
    """
    data = whiten_payload(payload) + compute_crc(payload) * header.has_crc
    nibbles = header.encode_nibbles() * header.is_explicit
    nibbles += [nibble for byte in data for nibble in (byte & 15, byte >> 4)]
    width = get_first_block_width(sf)
    first, remainder = np.split(np.array(nibbles + [0] * (width - len(nibbles))), [width])
    return np.concatenate(
        [
            encode_blocks(first, sf, width, FIRST_BLOCK_SYMBOLS),
            encode_blocks(remainder, sf, sf - 2 * ldro, header.codeword_bits),
        ]
    )
