"""Streaming detection of LoRa preambles. docs/detection.md describes the method."""

from chirpmark.dsp.detect.stream import find_packets

__all__ = ["find_packets"]
