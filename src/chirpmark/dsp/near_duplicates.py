"""Detection of bursts that are one reception, stored twice.

A recording that is trimmed, rescaled or converted gives bursts with other sample values, but with
the same receiver noise. Two receptions never share their noise, however alike the packets are.
"""

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array, split_chunks
from chirpmark.core.threads import parallel_map

SIGNATURE_LENGTH = 128

_SEARCH_STRIDE = 5  # The nearest-neighbor search uses every fifth value of a signature.
_MAX_DISTANCE_RATIO = 0.22
_MAX_SNR_DB = 55.0  # Above this, the SNR estimate may be distortion, which distinct bursts share.


def compute_signatures(bursts: Array) -> NDArray[np.float16]:
    """Return each burst's envelope in `SIGNATURE_LENGTH` blocks, relative to its mean.

    A chirp has a constant envelope, so this is the receiver noise plus a low-rank distortion. It
    does not depend on gain, phase or CFO, and hardly on a delay of a fraction of a chip.

    Parameters
    ----------
    bursts : complex64, shape (burst, sample)

    Returns
    -------
    float16, shape (burst, SIGNATURE_LENGTH)
        Zeros for a burst that is shorter than that, empty or not finite.
    """
    if bursts.shape[1] < SIGNATURE_LENGTH:
        return np.zeros((len(bursts), SIGNATURE_LENGTH), np.float16)
    edges = np.linspace(0, bursts.shape[1], SIGNATURE_LENGTH + 1).astype(np.intp)
    with np.errstate(invalid="ignore", over="ignore"):
        envelope = np.add.reduceat(np.abs(bursts), edges[:-1], axis=1) / np.diff(edges)
        signatures = envelope / envelope.mean(axis=1, keepdims=True) - 1
    return np.nan_to_num(signatures).astype(np.float16)


def find_near_duplicates(signatures: Array, snr_db: Array, *, burst_chips: int) -> NDArray[np.intp]:
    """Find each burst that repeats the receiver noise of an earlier one.

    Noise adds a variance of 1 / (2 SNR n) to the mean envelope of n chips, so the signatures of two
    receptions are at least a known distance apart. A burst that is closer than
    `_MAX_DISTANCE_RATIO` times that distance to an earlier one is a copy of it.

    Parameters
    ----------
    signatures : shape (row, SIGNATURE_LENGTH)
    snr_db : shape (burst,)
        In-band SNR of the last rows, which are examined. Rows before them are only compared with.
    burst_chips : int
        The length of a burst in chips.

    Returns
    -------
    intp, shape (burst,)
        The row of the earlier burst, or -1.
    """
    start = len(signatures) - len(snr_db)
    signatures = signatures.astype(np.float32)
    nearest = _find_nearest_earlier(signatures[:, ::_SEARCH_STRIDE], start)[start:]
    variance = np.square(signatures[start:] - signatures[nearest]).mean(axis=1)
    noise_variance = SIGNATURE_LENGTH / max(burst_chips, SIGNATURE_LENGTH) * 10 ** (-snr_db / 10)
    # At a low SNR the envelope is not linear in the noise; its own variance is then the bound.
    noise_variance = np.minimum(noise_variance, 2 * signatures[start:].var(axis=1))
    is_copy = variance < _MAX_DISTANCE_RATIO**2 * noise_variance
    return np.where(is_copy & (snr_db < _MAX_SNR_DB), nearest, -1)


def _find_nearest_earlier(points: Array, start: int) -> NDArray[np.intp]:
    """Return the nearest earlier row of each row from `start` on, and -1 for the others."""
    points = points - points.mean(axis=0)
    # One product gives |b|^2 - 2 a.b, which orders the rows b as |a - b|^2 does.
    queries = np.column_stack([-2 * points, np.ones(len(points), np.float32)])
    keys = np.column_stack([points, np.square(points).sum(axis=1)])

    def search_chunk(rows: Array) -> Array:
        distances = queries[rows] @ keys[: rows[-1] + 1].T
        distances[:, rows[0] :][np.triu_indices(len(rows))] = np.inf
        return distances.argmin(axis=1)

    first = min(max(start, 1), len(points))
    chunks = split_chunks(np.arange(first, len(points)), 64)
    return np.concatenate([np.full(first, -1), *parallel_map(search_chunk, chunks)])
