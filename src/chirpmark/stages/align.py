"""The align stage, and the correction of bursts with its estimates."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.types import SAMPLES_PER_CHIP, Batch, Radio
from chirpmark.dsp.alignment.estimation import (
    SYMBOL_MISMATCH,
    apply_alignment,
    estimate_alignment,
    require_burst_length,
)
from chirpmark.lora.bursts import demodulate_bursts
from chirpmark.stages.base import Stage


@register("align", "ideal")
@dataclass
class Align(Stage):
    """Estimate the fields of `Alignment`, and reject bursts that do not match the symbols.

    The estimates are added as columns. The samples are unchanged: each preproc stage corrects them.
    With `symbols="auto"`, each burst is first demodulated, which adds the column `symbols`.
    """

    clock = "align"

    def transform(self, batch: Batch) -> Batch:
        removed_hz = batch.columns.get("removed_hz", np.zeros(len(batch)))
        if batch.radio.is_auto:
            columns = _align_demodulated_bursts(batch.data, batch.radio, removed_hz != 0)
        else:
            columns = vars(estimate_alignment(batch.data, batch.radio, removed_hz != 0)).copy()
        columns["cfo_hz"] = columns["cfo_hz"] + removed_hz
        if (earlier_reason := batch.columns.get("reason")) is not None:
            columns["reason"] = np.where(earlier_reason != "", earlier_reason, columns["reason"])
        return batch.with_columns(**columns)


def _align_demodulated_bursts(bursts: Array, radio: Radio, is_centered: Array) -> dict[str, Array]:
    require_burst_length(bursts, radio)
    symbols = np.zeros((len(bursts), radio.symbol_count), np.int16)
    # A centered burst is usually an extracted preamble. Demodulation would take the strongest
    # signal in it, which may be on another channel.
    preamble = replace(radio, symbols=(0,) * radio.symbol_count)
    centered = estimate_alignment(bursts[is_centered], preamble, is_centered=True)
    is_valid = is_centered.copy()
    is_valid[is_centered] = centered.reason == ""
    parts = [{name: column[centered.reason == ""] for name, column in vars(centered).items()}]
    row_groups, remaining = [np.flatnonzero(is_valid)], np.flatnonzero(~is_valid)
    if len(remaining):
        demodulated = demodulate_bursts(bursts[remaining], radio)
        symbols[remaining], is_valid[remaining] = demodulated.symbols, demodulated.is_valid
        sequences, indices = np.unique(symbols[remaining], axis=0, return_inverse=True)
        for index, sequence in enumerate(sequences.tolist()):
            row_groups.append(rows := remaining[indices == index])
            parts.append(vars(estimate_alignment(bursts[rows], replace(radio, symbols=sequence))))
    order = np.argsort(np.concatenate(row_groups))
    columns = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    # The strongest bins of noise pass for symbols in the alignment's own test.
    is_noise = ~is_valid & (columns["reason"] == "")
    reason = np.where(is_noise, SYMBOL_MISMATCH, columns["reason"])
    return columns | {"reason": reason, "symbols": symbols}


def get_burst_symbols(batch: Batch) -> Array:
    """Return the (burst, symbol) cyclic shifts of aligned bursts, demodulated or fixed."""
    if batch.radio.is_auto:
        return batch.columns["symbols"]
    return np.tile(batch.radio.symbols, (len(batch), 1))


def require_fixed_symbols(radio: Radio) -> None:
    """Raise `ChirpmarkError` if the symbols may differ from burst to burst."""
    if radio.is_auto:
        raise ChirpmarkError(
            "This method requires fixed symbols, since it would otherwise learn the payload. List "
            "them in dataset.radio.symbols, or use experiment=phase, which supports symbols=auto."
        )


def correct_bursts(batch: Batch, target: Radio) -> NDArray[np.complex64]:
    """Apply the align stage's estimates, and resample to the sample rate of `target`."""
    residual_cfo_hz = batch.columns["cfo_hz"] - batch.columns.get("removed_hz", 0.0)
    estimates = residual_cfo_hz, batch.columns["delay_samples"], batch.columns["phase_rad"]
    return apply_alignment(batch.data, batch.radio, target, *estimates)


def corrected(batch: Batch) -> NDArray[np.complex64]:
    """Remove each burst's carrier frequency offset (CFO), delay and phase.

    Parameters
    ----------
    batch : Batch
        Bursts with the align stage's columns, as a `preproc` stage receives them.

    Returns
    -------
    complex64, shape (burst, sample)
        A new array, at unit RMS and 8 samples per chip.

    Raises
    ------
    ChirpmarkError
        With `symbols="auto"`, where the waveform depends on the payload.
    """
    require_fixed_symbols(batch.radio)
    return correct_bursts(batch, batch.radio.at_samples_per_chip(SAMPLES_PER_CHIP))
