"""Reports of recordings in which no packet was detected."""

import logging

from chirpmark.core.text import escape_control_characters
from chirpmark.extraction.extractor import PacketExtractor
from chirpmark.io.filenames import format_source_name

logger = logging.getLogger(__name__)

_MAX_DIAGNOSES = 3


class EmptyRecordingReporter:
    """Logs each recording without packets. Diagnosis is slow, so only the first few get one."""

    def __init__(self) -> None:
        self._count = 0

    def report_recording(self, extractor: PacketExtractor) -> None:
        self._count += 1
        message = f"No packet was found in {format_source_name(extractor.recording.name)}."
        if self._count <= _MAX_DIAGNOSES:
            message = diagnose_empty_recording(extractor)
        logger.warning(escape_control_characters(message))


def diagnose_empty_recording(extractor: PacketExtractor) -> str:
    """Describe the cause, or that it is unknown. Of a pipe, the last seconds are examined."""
    name = format_source_name(extractor.recording.name)
    return f"No packet was found in {name}: {extractor.check.find_cause()}."
