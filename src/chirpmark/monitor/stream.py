"""Verification of a stream of decoded packets: their times, their records and the status log."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

from chirpmark.extraction.decoding import DecodeResult
from chirpmark.io.filenames import is_pipe
from chirpmark.lora.link import LinkHeader
from chirpmark.monitor.measurement import measure_samples
from chirpmark.monitor.profile import Verification
from chirpmark.monitor.verifier import Verifier

logger = logging.getLogger(__name__)

_MAX_LAG_S = 5.0
_LAG_WARNING_INTERVAL_S = 60.0
_DECODED_KEYS = ("payload_hex", "crc_ok", "coding_rate", "sync_word", "protocol", "frame_counter")
_VERIFICATION_KEYS = ("status", "alert", "distance", "reason", "frame_counter_status")
_NO_ADDRESS = "the packet names no transmitter"


class PacketClock:
    """Assigns each packet a Unix time.

    A file without a start time begins at its modification time, or after the last packet if that is
    later. Its gap to the packets before it is unknown.
    """

    def __init__(self, last_time_s: float | None) -> None:
        self._last_time_s = last_time_s or 0.0
        self._file: str | None = None
        self._file_start_s = 0.0

    def get_time(self, result: DecodeResult) -> tuple[float, bool]:
        """Return the packet's time, and whether the gap to the packet before it is unknown."""
        metadata = result.metadata
        time_s, is_gap_unknown = metadata.time_s, False
        if not isfinite(time_s):
            if is_gap_unknown := metadata.file != self._file or metadata.burst is not None:
                modified_s = Path(metadata.file or ".").stat().st_mtime
                self._file_start_s = max(modified_s, self._last_time_s + 1)
            is_recorded = result.sample_rate_hz and isfinite(metadata.start_sample)
            elapsed_s = metadata.start_sample / (result.sample_rate_hz or 1) if is_recorded else 0.0
            time_s = self._file_start_s + elapsed_s
        self._file, self._last_time_s = metadata.file, time_s
        return time_s, is_gap_unknown


class StreamMonitor:
    """Verifies decoded packets, and counts their statuses.

    Parameters
    ----------
    verifier : Verifier
    default_address : str, optional
        The address of packets that carry none.
    """

    def __init__(self, verifier: Verifier, default_address: str | None = None) -> None:
        self._verifier, self._default_address = verifier, default_address
        self._clock = PacketClock(verifier.store.read_last_time_s() if verifier.store else None)
        self._last_warning_s = -_LAG_WARNING_INTERVAL_S
        self.counts = Counter(dict.fromkeys(("learning", "match", "mismatch", "inconclusive"), 0))
        self.alert_count = 0

    def iter_records(self, results: Iterable[DecodeResult]) -> Iterator[dict[str, Any]]:
        """Yield each packet's record. The caller commits the state before it asks for the next."""
        for result in results:
            self._check_lag(result)
            address = self._get_address(result)
            verification = self._verify_packet(result, address)
            self.counts[verification.status] += 1
            self.alert_count += verification.alert
            record = dict.fromkeys(_DECODED_KEYS) | result.to_dict() | {"address": address}
            if verification.cfo_hz is not None:
                record["cfo_hz"] = round(verification.cfo_hz, 1)
                record["channel_hz"] = verification.channel_hz
            yield record | {key: getattr(verification, key) for key in _VERIFICATION_KEYS}

    def format_status(self) -> str:
        statuses = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        return f"{self.counts.total():,} packets: {statuses}. {self.alert_count:,} with an alert."

    @contextmanager
    def log_status(self, interval_s: float) -> Iterator[None]:
        """Log the counts every `interval_s` while the context is open, also on a silent band."""
        is_closed = threading.Event()

        def log_until_closed() -> None:
            while not is_closed.wait(interval_s):
                logger.info(f"Status: {self.format_status()}")

        threading.Thread(target=log_until_closed, daemon=True).start()
        try:
            yield
        finally:
            is_closed.set()

    def _get_address(self, result: DecodeResult) -> str | None:
        link = result.packet.link if result.packet else LinkHeader()
        # A downlink or a relayed packet is known to come from another transmitter.
        return link.address or (None if link.protocol else self._default_address)

    def _verify_packet(self, result: DecodeResult, address: str | None) -> Verification:
        time_s, is_gap_unknown = self._clock.get_time(result)
        if is_gap_unknown:
            self._verifier.mark_unknown_gap()
        if address and (burst := result.burst):
            removed_hz = float(burst.columns["removed_hz"][0])
            packet = measure_samples(
                burst.data[0], replace(burst.radio, symbols="auto"), removed_hz
            )
            return self._verifier.verify_measurement(packet, address, time_s)
        if address and not result.reason:
            return self._verifier.verify_result(result, address, time_s)
        return Verification("inconclusive", False, None, result.reason or _NO_ADDRESS)

    def _check_lag(self, result: DecodeResult) -> None:
        metadata, packet = result.metadata, result.packet
        if not (packet and result.sample_rate_hz and metadata.file and is_pipe(metadata.file)):
            return
        airtime_s = (packet.end_sample - metadata.start_sample) / result.sample_rate_hz
        lag_s, now_s = time.time() - metadata.time_s - airtime_s, time.monotonic()
        if lag_s > _MAX_LAG_S and now_s > self._last_warning_s + _LAG_WARNING_INTERVAL_S:
            self._last_warning_s = now_s
            logger.warning(
                f"The monitor is {lag_s:.0f} s behind the stream. Restrict the search with `sf`, "
                "`bandwidth_hz` or `channels_hz`, or lower the sample rate."
            )
