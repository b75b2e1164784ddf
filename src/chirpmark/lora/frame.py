"""Decoding of a frame from its symbol metrics."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.lora import coding
from chirpmark.lora.block_decoder import DecodedBlocks, decode_blocks
from chirpmark.lora.coding import FIRST_BLOCK_SYMBOLS, HEADER_NIBBLES, PhyHeader

# The header has only 9 check bits, so the first block must also be unlikely to be noise.
_MIN_FIRST_BLOCK_NATS = 8.0
# The log prior odds that a transmitter follows the data sheets' rule for LDRO.
_LDRO_RULE_NATS = 3.0
# The less likely LDRO setting is tested against the CRC only if it is within this margin.
_LDRO_MARGIN_NATS = 8.0


@dataclass(frozen=True)
class Frame:
    """A decoded frame.

    Attributes
    ----------
    header : PhyHeader
    ldro : bool
        Whether low-data-rate optimization was in use.
    payload : bytes
        Only the received bytes, if the frame is truncated.
    crc_ok : bool or None
        None if the frame has no CRC.
    is_truncated : bool
        Whether the samples end before the frame does.
    symbols : int32 ndarray, shape (symbol,)
        The cyclic shifts of the complete blocks, after error correction.
    """

    header: PhyHeader
    ldro: bool
    payload: bytes
    crc_ok: bool | None
    is_truncated: bool
    symbols: Array


def decode_frame(
    sf: int, bandwidth_hz: float, implicit_header: PhyHeader | None = None
) -> Generator[int, Array, Frame | None]:
    """Decode one frame, as a coroutine, since its length is known only after its header.

    LDRO is not signaled. The setting with the higher likelihood is decoded first, and the other
    only if the likelihoods are close and the CRC fails. The CRC thus tests at most two candidates.

    Yields
    ------
    int
        The number of symbols required so far. Send their metrics, float32 of shape (symbol, 2^sf),
        or fewer rows if the input has ended.

    Returns
    -------
    Frame or None
        None if there is no valid header.
    """
    metrics = yield FIRST_BLOCK_SYMBOLS
    first = decode_blocks(metrics, coding.get_first_block_width(sf), FIRST_BLOCK_SYMBOLS)
    if first.evidence < _MIN_FIRST_BLOCK_NATS:
        return None
    header = implicit_header or coding.parse_phy_header(first.nibbles.tolist())
    if header is None:
        return None

    metrics = yield header.count_symbols(sf, ldro=False)
    recommended = coding.is_ldro_recommended(sf, bandwidth_hz)
    blocks = {
        ldro: decode_blocks(metrics[FIRST_BLOCK_SYMBOLS:], sf - 2 * ldro, header.codeword_bits)
        for ldro in ((False, True) if sf >= 7 else (False,))
    }
    scores = {
        ldro: blocks[ldro].evidence + _LDRO_RULE_NATS * (ldro == recommended) for ldro in blocks
    }
    frames = []
    for ldro in sorted(scores, key=scores.__getitem__, reverse=True):
        if scores[ldro] < max(scores.values()) - _LDRO_MARGIN_NATS:
            break
        if ldro:
            metrics = yield header.count_symbols(sf, ldro=True)
            blocks[ldro] = decode_blocks(
                metrics[FIRST_BLOCK_SYMBOLS:], sf - 2, header.codeword_bits
            )
        frames.append(_assemble_frame(header, ldro, first, blocks[ldro]))
        if frames[-1].crc_ok is not False:
            return frames[-1]
    return frames[0]


def decode_stored_frame(
    metrics: Array, bandwidth_hz: float, implicit_header: PhyHeader | None = None
) -> Frame | None:
    """Run `decode_frame` on the metrics of all available symbols: shape (symbol, 2^sf)."""
    decoder = decode_frame(metrics.shape[1].bit_length() - 1, bandwidth_hz, implicit_header)
    try:
        count = next(decoder)
        while True:
            count = decoder.send(metrics[:count])
    except StopIteration as stop:
        frame: Frame | None = stop.value
        return frame


def _assemble_frame(
    header: PhyHeader, ldro: bool, first: DecodedBlocks, remainder: DecodedBlocks
) -> Frame:
    nibbles = np.concatenate([first.nibbles, remainder.nibbles])
    is_truncated = len(nibbles) < header.nibble_count
    nibbles = nibbles[HEADER_NIBBLES * header.is_explicit : header.nibble_count]
    data = (nibbles[:-1:2] | nibbles[1::2] << 4).tobytes()
    payload = coding.whiten_payload(data[: header.payload_length])
    crc_ok = data[header.payload_length :] == coding.compute_crc(payload)
    symbols = np.concatenate([first.symbols, remainder.symbols])
    return Frame(header, ldro, payload, crc_ok if header.has_crc else None, is_truncated, symbols)
