"""The options and results of decoding."""

from dataclasses import asdict, dataclass
from typing import Any

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_choice, require_int
from chirpmark.lora.coding import MAX_PAYLOAD_BYTES, PhyHeader
from chirpmark.lora.frame import Frame
from chirpmark.lora.link import PROTOCOL_SYNC_WORDS, LinkHeader, parse_link_header


@dataclass(frozen=True)
class DecodeOptions:
    """What the decoder cannot read from a packet, and what it returns.

    Parameters
    ----------
    implicit_header : PhyHeader, optional
        The parameters of every packet, with `is_explicit=False`. By default, headers are explicit.
    protocol : {"lorawan", "meshtastic"}, optional
        Parse every payload as this protocol. By default, the sync word selects it.
    samples_per_chip : {1, 2, 4, 8}, optional
        The rate of `DecodedPacket.aligned`, which is omitted by default.
    """

    implicit_header: PhyHeader | None = None
    protocol: str | None = None
    samples_per_chip: int | None = None

    def __post_init__(self) -> None:
        if self.protocol is not None:
            require_choice("`protocol`", self.protocol, *PROTOCOL_SYNC_WORDS)
        require_choice("`samples_per_chip`", self.samples_per_chip, 1, 2, 4, 8, None)

    def parse_link_header(self, frame: Frame, sync_word: int | None) -> LinkHeader:
        """Return the link header of `frame`. It is empty unless the CRC is valid."""
        if not frame.crc_ok:
            return LinkHeader()
        return parse_link_header(frame.payload, sync_word, self.protocol)


def create_implicit_header(
    implicit_length: int | None, coding_rate: str | None, has_crc: bool
) -> PhyHeader | None:
    """Return the header that a user specifies, or None for explicit headers."""
    if implicit_length is None:
        if coding_rate is not None or not has_crc:
            raise ChirpmarkError(
                "`coding_rate` and `has_crc` apply only with `implicit_length`. "
                "An explicit header specifies them itself."
            )
        return None
    require_int("`implicit_length`", implicit_length, 1, MAX_PAYLOAD_BYTES)
    coding_rate = "4/5" if coding_rate is None else coding_rate
    require_choice("`coding_rate`", coding_rate, "4/5", "4/6", "4/7", "4/8")
    return PhyHeader(implicit_length, int(coding_rate[-1]), bool(has_crc), is_explicit=False)


@dataclass(frozen=True)
class AlignedPacket:
    """A packet's up-chirp symbols, without delay, clock error, CFO or IQ inversion.

    The rows are up to eight preamble up-chirps, the two sync symbols, and then the frame's symbols.
    Each starts on its symbol boundary. The carrier phase is not removed.

    Attributes
    ----------
    samples : complex64 ndarray, shape (symbol, 2^sf * samples_per_chip)
    symbols : int ndarray, shape (symbol,)
        The cyclic shift of each row, in chips.
    previous_symbols : int ndarray, shape (symbol,)
        The shift of the preceding row, or -1 if that row does not end where this one starts.
    samples_per_chip : int
    """

    samples: Array
    symbols: Array
    previous_symbols: Array
    samples_per_chip: int


@dataclass(frozen=True)
class DecodedPacket:
    """A packet with a valid PHY header.

    Attributes
    ----------
    frame : Frame
        The header, payload, CRC result and symbols.
    link : LinkHeader
    sync_word : int or None
        None for a stored burst, which starts after it.
    offset_hz : float
        The carrier relative to the recording's center frequency, averaged over the frame.
    clock_error_ppm : float or None
        The chip rate relative to the receiver's clock. Positive for a fast transmitter.
    end_sample : float
        The stream index after the frame's last decoded symbol.
    aligned : AlignedPacket or None
    """

    frame: Frame
    link: LinkHeader
    sync_word: int | None
    offset_hz: float
    clock_error_ppm: float | None
    end_sample: float
    aligned: AlignedPacket | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the scalar fields for JSON."""
        frame, clock_error_ppm = self.frame, self.clock_error_ppm
        return {
            "payload_hex": frame.payload.hex(),
            "payload_length": frame.header.payload_length,
            "crc_ok": frame.crc_ok,
            "coding_rate": frame.header.coding_rate,
            "ldro": None if frame.is_truncated else frame.ldro,
            "sync_word": self.sync_word,
            **asdict(self.link),
            "clock_error_ppm": clock_error_ppm and round(clock_error_ppm, 1),
        }
