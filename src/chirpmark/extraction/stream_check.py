"""Checks on a recording while it is read: its sample format, and why a pipe yields no packet."""

import logging
from collections import deque
from dataclasses import replace

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.text import escape_control_characters
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.sample_buffer import SampleBuffer
from chirpmark.extraction.causes import find_better_format, find_burst_start, find_cause
from chirpmark.io import format_check
from chirpmark.io.filenames import format_source_name
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import Recording
from chirpmark.io.samples import require_format

logger = logging.getLogger(__name__)

_FORMAT_CHECK_SAMPLES = 1 << 18
_WINDOW_S = 1.5
_MAX_WINDOW_SAMPLES = 1 << 22
_IDLE_REPORT_WINDOWS = 4
_MAX_BURST_DIAGNOSES = 3
_MIN_CLIPPED_SNR_DB = 15.0


class StreamCheck:
    """Receives each chunk before the detector does.

    Until a pipe yields its first packet, its latest two windows are retained. A burst in the older
    one has had time to be detected, so it is diagnosed and logged.
    """

    def __init__(self, recording: Recording, options: ReadOptions) -> None:
        self._recording, self._options = recording, options
        self._head: list[Array] = []
        self._next_check_samples: float = format_check.MIN_SAMPLES
        self._is_diagnosing = recording.n_samples is None
        self._window_samples = min(_WINDOW_S * recording.sample_rate_hz, _MAX_WINDOW_SAMPLES)
        self._windows: deque[list[Array]] = deque([[]], maxlen=2)
        self._window_fill = self._window_count = self._burst_count = 0
        self._cause: str | None = None
        self._format_cause: str | None = None
        self._has_packet = False

    def accept_chunk(self, chunk: Array) -> bool:
        """Return False if the samples so far rule out the declared format."""
        if self._format_cause:
            return False
        if self._is_diagnosing:
            if self._window_fill >= self._window_samples:
                self._diagnose_windows()
            self._windows[-1].append(chunk)
            self._window_fill += len(chunk)
        if self._next_check_samples == np.inf:
            return True
        self._head.append(chunk)
        if (sample_count := sum(map(len, self._head))) < self._next_check_samples:
            return True
        head, format = np.concatenate(self._head), require_format(self._recording.sample_format)
        self._head, self._next_check_samples = [head], 2 * sample_count
        if sample_count >= min(_FORMAT_CHECK_SAMPLES, self._recording.n_samples or np.inf):
            self._head, self._next_check_samples = [], np.inf
        return not format_check.find_wrong_format_evidence(head, format)

    def accept_packet(self, packet: Packet, buffer: SampleBuffer) -> bool:
        """Return False if the first packet has shown that the declared format is wrong.

        A strong signal is still detected in the wrong integer format, as a clipped packet with a
        low SNR. A packet that really saturates the receiver has a high one.
        """
        if (
            not self._has_packet
            and "clipped" in packet.flags
            and packet.snr_db < _MIN_CLIPPED_SNR_DB
        ):
            # A multiple of 8 samples is aligned in every format.
            samples = buffer.get_samples(buffer.begin + -buffer.begin % 8, buffer.end)
            self._format_cause = find_better_format(samples, self._recording, packet.snr_db)
        self._has_packet, self._is_diagnosing = True, False
        self._windows.clear()
        return not self._format_cause

    def find_cause(self) -> str:
        """Describe why the finished recording yielded no packet."""
        if self._format_cause:
            return self._format_cause
        if self._recording.n_samples is not None:
            return find_cause(self._recording, self._options)
        excerpt = self._get_excerpt()
        if self._cause and (self._has_remedy or find_burst_start(excerpt) is None):
            return self._cause
        return find_cause(excerpt, self._options)

    @property
    def _has_remedy(self) -> bool:
        """Whether the logged cause names a parameter to change."""
        return "`" in (self._cause or "")

    def _get_excerpt(self) -> Recording:
        chunks = [chunk for window in self._windows for chunk in window]
        return replace(self._recording, iter_chunks=lambda: iter(chunks))

    def _diagnose_windows(self) -> None:
        self._window_count += 1
        is_finished = self._has_remedy or self._burst_count >= _MAX_BURST_DIAGNOSES
        if len(self._windows) == 2 and not is_finished:
            excerpt = self._get_excerpt()
            start = find_burst_start(excerpt)
            has_burst = start is not None and start < self._window_samples
            is_idle = (
                not self._cause and start is None and self._window_count >= _IDLE_REPORT_WINDOWS
            )
            if has_burst or is_idle:
                self._burst_count += has_burst
                if (cause := find_cause(excerpt, self._options)) != self._cause:
                    name, self._cause = format_source_name(self._recording.name), cause
                    logger.warning(escape_control_characters(f"No packet yet in {name}: {cause}."))
        self._windows.append([])
        self._window_fill = 0
