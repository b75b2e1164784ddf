"""The layout of a packet before its frame: up-chirps, sync word and start-of-frame delimiter."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.lora.link import PROTOCOL_SYNC_WORDS

SYNC_SYMBOLS = 2
SFD_SYMBOLS = 2.25
"""Down-chirps in the start-of-frame delimiter (SFD)."""
PRIVATE_SYNC_WORD = 0x12

# Each nibble's cyclic shift if unsigned, and if signed, as SX126x chips transmit it.
_SYNC_SHIFTS = 8 * np.array([(nibble, (nibble ^ 8) - 8) for nibble in range(16)])
# The log prior odds of a standard sync word against any other. Sync symbols have no error control.
_STANDARD_SYNC_WORD_NATS = 5.0


def count_fine_sync_symbols(sf: int) -> int:
    """Return the number of up-chirps between the SFD and the frame. SX126x chips add two."""
    return 2 if sf < 7 else 0


def encode_sync_word(sync_word: int, sf: int) -> Array:
    """Return the two sync symbols: 8 times each nibble, high nibble first."""
    return np.asarray(_SYNC_SHIFTS[[sync_word >> 4, sync_word & 15], 0] % (1 << sf))


def decode_sync_word(metrics: Array) -> int:
    """Return the maximum a posteriori sync word, from symbol metrics of shape (2, 2^sf)."""
    high, low = metrics[:, _SYNC_SHIFTS % metrics.shape[1]].max(axis=2)
    scores = np.add.outer(high, low).ravel()
    scores[[PRIVATE_SYNC_WORD, *PROTOCOL_SYNC_WORDS.values()]] += _STANDARD_SYNC_WORD_NATS
    return int(scores.argmax())


def select_sync_symbols(metrics: Array, sync_word: int) -> Array:
    """Return the two cyclic shifts that most likely carried `sync_word`."""
    shifts = _SYNC_SHIFTS[[sync_word >> 4, sync_word & 15]] % metrics.shape[1]
    return np.asarray(shifts[[0, 1], np.take_along_axis(metrics, shifts, 1).argmax(axis=1)])
