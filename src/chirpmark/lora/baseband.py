"""One packet's channel, downconverted from the stream as its samples arrive."""

import math

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.downconversion import design_lowpass, downconvert_and_resample
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.sample_buffer import SampleBuffer


class PacketBaseband:
    """A packet's samples at `oversampling` samples per chip, centered on 0 Hz and not inverted.

    Index 0 of `samples` is at the stream's fractional index `origin_sample`.
    """

    def __init__(
        self, packet: Packet, sample_rate_hz: float, origin_sample: float, oversampling: int
    ) -> None:
        self.packet, self.origin_sample, self.oversampling = packet, origin_sample, oversampling
        self.samples: Array = np.empty(0, np.complex64)
        self._storage = self.samples
        self._cycles_per_sample = packet.offset_hz / sample_rate_hz
        samples_per_chip = sample_rate_hz / packet.bandwidth_hz
        self._step = samples_per_chip / oversampling
        # Near one sample per chip, the filter's transition band is at the channel's edges.
        length = 8 if samples_per_chip >= 2 else 62
        self._table = design_lowpass(max(self._step, 1.0), length, 6.0)
        self._filter_margin = self._table.shape[1] // 2 + 1

    @property
    def length_chips(self) -> float:
        return len(self.samples) / self.oversampling

    @property
    def next_input_sample(self) -> int:
        """The earliest stream index that the next call of `extend_samples` reads."""
        return math.floor(self.locate_sample(self.length_chips)) - self._filter_margin

    def locate_sample(self, position_chips: float) -> float:
        """Return the stream index of a position in `samples`."""
        return float(self.origin_sample + position_chips * self.oversampling * self._step)

    def extend_samples(self, buffer: SampleBuffer, length_chips: float, *, is_final: bool) -> None:
        """Downconvert until `samples` spans `length_chips`, or up to the end of `buffer`."""
        length, target = len(self.samples), math.ceil(length_chips * self.oversampling)
        end = buffer.end - (0 if is_final else self._filter_margin)
        stop = min(target, math.floor((end - self.origin_sample) / self._step))
        if stop <= length:
            return
        if target > len(self._storage):
            self._storage = np.empty(target, np.complex64)
            self._storage[:length] = self.samples
        first = max(self.next_input_sample, buffer.begin)
        added = downconvert_and_resample(
            buffer.get_samples(first, self.origin_sample + stop * self._step + self._filter_margin),
            dc=self.packet.dc_offset,
            cycles_per_sample=self._cycles_per_sample,
            start=self.origin_sample + length * self._step - first,
            step=self._step,
            count=stop - length,
            table=self._table,
        )
        # The mixer's phase restarts in each call.
        added *= np.complex64(np.exp(-2j * np.pi * self._cycles_per_sample * self._step * length))
        self._storage[length:stop] = added.conj() if "inverted" in self.packet.flags else added
        self.samples = self._storage[:stop]
