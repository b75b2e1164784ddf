"""Statistical tests for samples that were decoded with the wrong format."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.io.samples import SampleFormat, require_format

CANDIDATE_FORMATS = tuple(
    map(
        require_format, ("cu8", "cs8", "cs16", "cf32", "cf64", "cu16", "cs16_be", "cf32_be", "cs32")
    )
)
MIN_SAMPLES = 2048

_MAX_SAMPLES = 1 << 18
_MAX_STATISTICS_SAMPLES = 1 << 15
_BLOCK_COMPONENTS = 1024
_FULL_RANGE = "they fill the whole range, as random bytes or a saturated receiver do"


def find_wrong_format_evidence(samples: Array, format: SampleFormat) -> str | None:
    """Return evidence that rules `format` out, or None. A valid recording must never give any.

    Apart from wraparound, it requires that the same bytes are plausible in another format.
    """
    if len(samples) < MIN_SAMPLES:
        return None
    if format.clip_level and has_wraparound(samples):
        return "they wrap around at full scale, as signed and unsigned integers do when confused"
    samples = samples[:_MAX_STATISTICS_SAMPLES]
    if not (evidence := detect_format_mismatch(samples, format)):
        return None
    others = list_plausible_formats(format.encode_samples(samples), exclude=format)
    if evidence == _FULL_RANGE:  # Also true of a strong signal, so only floats are decisive.
        others = [other for other in others if not other.clip_level]
    return evidence if others else None


@np.errstate(invalid="ignore", over="ignore")
def detect_format_mismatch(samples: Array, format: SampleFormat) -> str | None:
    """Describe what is implausible about `samples`, if anything. It need not be the format."""
    components = samples[:_MAX_STATISTICS_SAMPLES].view(np.float32).reshape(-1, 2)
    magnitudes = np.abs(components[np.any(components != 0, axis=1)])
    if not len(magnitudes):
        return None
    if format.clip_level is None:
        is_invalid = ~(magnitudes < 1e10) | ((magnitudes > 0) & (magnitudes < 1e-20))
        if is_invalid.mean() > 0.02:
            return "many are NaN or out of range"
        # Neighbors differ by a factor of about 3 in noise, and by less in a signal.
        octaves = np.log2(magnitudes[np.all(~is_invalid & (magnitudes > 0), axis=1)])
        is_erratic = len(octaves) > 1 and np.median(np.abs(np.diff(octaves, axis=0))) > 5
        return "their exponents are erratic" if is_erratic else None
    low, high = sorted(components.std(axis=0))
    if high > max(3 * low, 0.02) and low > 0:
        return "I and Q differ greatly in magnitude"
    return _FULL_RANGE if magnitudes.mean(axis=0).max() > 0.35 else None


def has_wraparound(samples: Array) -> bool:
    """Whether integer samples were decoded with the wrong signedness.

    That moves values near zero to both ends of the range. A zero-mean signal passes through zero
    in every block, unless it is overdriven so far that almost all of its samples are clipped.
    """
    magnitudes = np.abs(np.ravel(samples)[:_MAX_SAMPLES].view(np.float32))
    blocks = magnitudes[: len(magnitudes) - len(magnitudes) % _BLOCK_COMPONENTS]
    blocks = blocks.reshape(-1, _BLOCK_COMPONENTS)
    is_wrapped, is_centered = blocks.min(axis=1) > 0.25, blocks.max(axis=1) < 0.75
    if is_centered.any() or is_wrapped.sum() < 2 or np.all(samples == samples.flat[0]):
        return False
    return bool(is_wrapped.all() or np.mean(blocks[is_wrapped] > 0.99) < 0.95)


@np.errstate(invalid="ignore", over="ignore")
def list_plausible_formats(raw: bytes, exclude: SampleFormat) -> list[SampleFormat]:
    """List the candidate formats in which `raw` looks like noise or a signal."""
    formats = []
    for format in (format for format in CANDIDATE_FORMATS if format.name != exclude.name):
        samples = format.decode_samples(raw[: _MAX_STATISTICS_SAMPLES * format.sample_bytes])
        is_varying = np.mean(samples[1:] != samples[:-1]) > 0.25 if len(samples) > 1 else False
        if is_varying and samples.real.any() and samples.imag.any():
            formats += [] if detect_format_mismatch(samples, format) else [format]
    return formats
