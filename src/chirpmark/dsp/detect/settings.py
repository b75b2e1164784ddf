"""The LoRa settings to search for."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from chirpmark.core import limits
from chirpmark.core.bandwidths import resolve_bandwidth_hz
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_int, require_number

SPREADING_FACTORS = range(5, 13)
DEFAULT_BANDWIDTHS_HZ = (62.5e3, 125e3, 250e3, 500e3)


@dataclass(frozen=True)
class SearchHypothesis:
    """One combination of spreading factor, bandwidth and IQ polarity to search for."""

    sf: int
    bandwidth_hz: float
    inverted: bool
    sample_rate_hz: float

    @cached_property
    def chips(self) -> int:
        return 1 << self.sf

    @cached_property
    def chip_samples(self) -> float:
        return self.sample_rate_hz / self.bandwidth_hz

    @cached_property
    def symbol_samples(self) -> float:
        return self.chips * self.chip_samples

    @cached_property
    def slope(self) -> float:
        """The preamble's chirp rate in cycles per sample squared, negative if inverted."""
        return (-1 if self.inverted else 1) / (self.chip_samples * self.symbol_samples)

    @cached_property
    def is_critically_sampled(self) -> bool:
        """At one sample per chip, aliasing hides a chirp's frequency wrap."""
        return self.chip_samples < 1.05

    def wrap_frequency(self, frequency_hz: float) -> float:
        """Return the alias of `frequency_hz` in the first Nyquist zone."""
        half_hz = self.sample_rate_hz / 2
        return (frequency_hz + half_hz) % self.sample_rate_hz - half_hz


def list_hypotheses(
    sample_rate_hz: float, sf: int | None, bandwidth_hz: float | None
) -> list[SearchHypothesis]:
    """Return the hypotheses that fit `sample_rate_hz`. None selects every default value."""
    factors, bandwidths = list(SPREADING_FACTORS), list(DEFAULT_BANDWIDTHS_HZ)
    if sf is not None:
        require_int("sf", sf, factors[0], factors[-1])
        factors = [int(sf)]
    if bandwidth_hz is not None:
        require_number("bandwidth_hz", bandwidth_hz, 1e3, 2e6)
        bandwidths = [resolve_bandwidth_hz(bandwidth_hz)]
    elif 2 ** factors[-1] * sample_rate_hz / bandwidths[0] > limits.MAX_BURST_SAMPLES:
        del bandwidths[0]
    if sample_rate_hz < bandwidths[0]:
        raise ChirpmarkError(
            f"sample_rate_hz={sample_rate_hz:g} is below bandwidth_hz={bandwidths[0]:g}."
        )
    symbol_samples = 2 ** factors[-1] * sample_rate_hz / bandwidths[0]
    if symbol_samples > limits.MAX_BURST_SAMPLES:
        raise ChirpmarkError(
            f"A symbol of sf={factors[-1]}, bandwidth_hz={bandwidths[0]:g} is {symbol_samples:.0f} "
            f"samples (limit {limits.MAX_BURST_SAMPLES}). Specify both, or lower sample_rate_hz."
        )
    return [
        SearchHypothesis(factor, width_hz, inverted, sample_rate_hz)
        for factor, width_hz, inverted in product(factors, bandwidths, (False, True))
        if width_hz <= sample_rate_hz
    ]
