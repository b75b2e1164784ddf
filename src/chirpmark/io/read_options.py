"""The options that every reader of recordings accepts."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from chirpmark.core import limits
from chirpmark.core.bandwidths import resolve_bandwidth_hz
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_int, require_number

MAX_FREQUENCY_HZ = 1e12


@dataclass(frozen=True)
class ReadOptions:
    """Overrides of a recording's metadata, and restrictions of the packet search.

    Parameters
    ----------
    format : str, optional
        Sample format, such as "cu8" or "ci16_be".
    sample_rate_hz : float, optional
        Complex samples per second.
    center_hz : float, optional
        The receiver's center frequency.
    sf, bandwidth_hz : optional
        The only spreading factor and bandwidth to search for. A data sheet's rounded bandwidth,
        such as 41.7e3, is replaced by the exact value.
    channels_hz : sequence of float, optional
        The only channels to search, as absolute frequencies or as offsets from the center.
    """

    format: str | None = None
    sample_rate_hz: float | None = None
    center_hz: float | None = None
    sf: int | None = None
    bandwidth_hz: float | None = None
    channels_hz: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.sf is not None:
            require_int("`sf`", self.sf, 5, 12)
        if self.bandwidth_hz is not None:
            require_number("`bandwidth_hz`", self.bandwidth_hz, 1e3, 2e6)
            object.__setattr__(self, "bandwidth_hz", resolve_bandwidth_hz(self.bandwidth_hz))
        if self.sample_rate_hz is not None:
            require_number("`sample_rate_hz`", self.sample_rate_hz, 1e3, limits.MAX_SAMPLE_RATE_HZ)
        if self.center_hz is not None:
            require_number("`center_hz`", self.center_hz, -MAX_FREQUENCY_HZ, MAX_FREQUENCY_HZ)
        if not isinstance(self.channels_hz, list | tuple | None):
            raise ChirpmarkError(f"`channels_hz` must be a list; got {self.channels_hz!r}.")
        for channel_hz in self.channels_hz or ():
            require_number("Each of `channels_hz`", channel_hz, -MAX_FREQUENCY_HZ, MAX_FREQUENCY_HZ)


@dataclass(frozen=True)
class ExtractionSettings:
    """How a model's training packets were extracted, which later recordings must match.

    Parameters
    ----------
    center_hz : float, optional
        The receiver's center frequency, which is the CFO's reference if there are no channels.
    channels_hz : sequence of float, optional
        The CFO is measured from the nearest of these. They do not restrict the search.
    keep : sequence of str
        The flags, such as "inverted", that do not reject a preamble.
    """

    center_hz: float | None = None
    channels_hz: Sequence[float] | None = None
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        ReadOptions(center_hz=self.center_hz, channels_hz=self.channels_hz)
        object.__setattr__(self, "channels_hz", tuple(self.channels_hz or ()) or None)
        object.__setattr__(self, "keep", tuple(self.keep))


def rename_parameters(message: str, names: Mapping[str, str]) -> str:
    """Respell each `parameter` or `parameter=value` in `message` for the caller's interface.

    Messages quote Python parameters in backticks. `names` maps them to flags or config keys.
    """
    return re.sub(
        r"`(\w+)(=[^`]*)?`",
        lambda match: names[match[1]] + (match[2] or "") if match[1] in names else match[0],
        message,
    )


@contextmanager
def translate_messages(names: Mapping[str, str]) -> Iterator[None]:
    """Apply `rename_parameters` to the block's log records and to a `ChirpmarkError` from it."""

    def rename_in_record(record: logging.LogRecord) -> logging.LogRecord:
        message = rename_parameters(str(record.msg), names)
        return logging.makeLogRecord(vars(record) | {"msg": message})

    handlers = list(logging.getLogger("chirpmark").handlers)
    for handler in handlers:
        handler.addFilter(rename_in_record)
    try:
        yield
    except ChirpmarkError as error:
        error.args = (rename_parameters(str(error), names),)
        raise
    finally:
        for handler in handlers:
            handler.removeFilter(rename_in_record)
