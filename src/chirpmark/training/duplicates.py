"""Removal of bursts that repeat an earlier one, exactly or after a conversion."""

from collections.abc import Sequence

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.hashing import compute_code_digest, compute_digest
from chirpmark.core.types import Radio
from chirpmark.dsp.near_duplicates import find_near_duplicates
from chirpmark.pipeline.cache import Arrays, Cache

CONTENT_COLUMNS = ("digest", "signature", "snr_db", "cfo_hz", "label", "source")


def find_duplicates(
    columns: Arrays, earlier: Sequence[Arrays], radio: Radio, cache: Cache
) -> Array:
    """Return which bursts repeat one of `earlier`, or one before them in `columns`.

    Both have `CONTENT_COLUMNS`. A burst that is repeated under another label is an error.
    """
    merged = {
        name: np.concatenate([some[name] for some in (*earlier, columns)])
        for name in CONTENT_COLUMNS
    }
    rows = np.arange(len(merged["digest"]) - len(columns["digest"]), len(merged["digest"]))
    _, first_rows, inverse = np.unique(merged["digest"], return_index=True, return_inverse=True)
    originals = first_rows[inverse[rows]]
    near_originals = _search_signatures(merged["signature"], columns["snr_db"], radio, cache)
    # A copy also has its original's CFO estimate, while a transmitter jitters by more than that.
    cfo_errors_hz = np.abs(merged["cfo_hz"][near_originals] - columns["cfo_hz"])
    is_near = (near_originals >= 0) & (
        cfo_errors_hz < _compute_cfo_tolerance_hz(columns["snr_db"], radio)
    )
    originals = np.where((originals == rows) & is_near, near_originals, originals)
    labels, sources = merged["label"], merged["source"]
    if len(conflicts := np.flatnonzero(labels[originals] != labels[rows])):
        copy, original = (
            f"{str(sources[row])!r} (label={str(labels[row])!r})"
            for row in (rows[conflicts[0]], originals[conflicts[0]])
        )
        raise ChirpmarkError(
            f"{len(conflicts)} bursts occur under two labels: {copy} duplicates {original}. "
            "Remove one copy of each, or correct its label."
        )
    return np.asarray(originals != rows)


def find_fitted_bursts(
    columns: Arrays, digests: Array, signatures: Array | None, radio: Radio, cache: Cache
) -> Array:
    """Return which bursts repeat those that a bundle was fitted on."""
    merged = np.concatenate([s for s in (signatures, columns["signature"]) if s is not None])
    is_near_duplicate = _search_signatures(merged, columns["snr_db"], radio, cache) >= 0
    return np.asarray(np.isin(columns["digest"], digests) | is_near_duplicate)


def _compute_cfo_tolerance_hz(snr_db: Array, radio: Radio) -> Array:
    """Return twice the Cramer-Rao bound of a tone's frequency, plus a floor for resampling."""
    duration_s = radio.burst_samples / radio.sample_rate_hz
    energy_ratio = 10 ** (snr_db / 10) * duration_s * radio.bandwidth_hz
    return np.asarray((np.sqrt(6 / energy_ratio) / np.pi + 1e-3) / duration_s)


def _search_signatures(signatures: Array, snr_db: Array, radio: Radio, cache: Cache) -> Array:
    chips = round(radio.burst_samples / radio.samples_per_chip)
    key = compute_digest(signatures, snr_db, chips, compute_code_digest(find_near_duplicates))
    arrays, _ = cache.get_arrays(
        "duplicates",
        key,
        lambda: {"originals": find_near_duplicates(signatures, snr_db, burst_chips=chips)},
    )
    return arrays["originals"]
