"""Resampling of bursts to a model's sample rate."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from chirpmark.core.types import Batch, Radio


def get_radio_mismatch(bursts: Radio, model: Radio) -> str | None:
    """Return why the model cannot classify such bursts, or None. Sample rates may differ."""
    if model.is_auto and bursts.bandwidth_hz == model.bandwidth_hz:
        return None
    if bursts.at_samples_per_chip(1) == model.at_samples_per_chip(1):
        return None
    return f"the bursts have {bursts}, but the model was trained on {model}"


def resample_batch(batch: Batch, radio: Radio) -> Batch:
    """Return the bursts at the sample rate of `radio`, by polyphase resampling."""
    if radio.is_auto:
        radio = replace(batch.radio, sample_rate_hz=radio.sample_rate_hz)
    if batch.radio == radio:
        return batch
    from scipy.signal import resample_poly

    ratio = Fraction(radio.burst_samples, batch.radio.burst_samples)
    with np.errstate(invalid="ignore", over="ignore"):
        data = resample_poly(batch.data, *ratio.as_integer_ratio(), axis=1)
    return batch.with_data(data.astype(np.complex64), radio)
