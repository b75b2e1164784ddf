"""The search for the reason why a recording yields no packet.

A format, sample rate or setting is recommended as a remedy only if the detector finds a packet
with it. Otherwise the description states what was observed, and that the cause is unknown.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.bandwidths import SUB_GHZ_BANDWIDTHS_HZ, WIDEBAND_BANDWIDTHS_HZ
from chirpmark.core.errors import ChirpmarkError
from chirpmark.dsp.detect import find_packets
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.settings import DEFAULT_BANDWIDTHS_HZ
from chirpmark.extraction.waterfall import Waterfall
from chirpmark.io import format_check
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import Recording, open_recording
from chirpmark.io.samples import SampleFormat, require_format

_RATES_KHZ = (2400, 2048, 2000, 1024, 1000, 250, 500, 1800, 2560, 3000, 3200, 4000, 8000, 10000)
_EXCERPT_SAMPLES = 1 << 21
_FORMAT_SAMPLES = 1 << 19
_SEARCH_SAMPLES = 1 << 25
_CHIRP_TIME_BANDWIDTH = 32
_MIN_DECHIRP_GAIN = 2.5
_MIN_UPCHIRPS = 6
_MIN_FORMAT_GAIN_DB = 5.0


@np.errstate(invalid="ignore", over="ignore")
def find_cause(recording: Recording, options: ReadOptions) -> str:
    """Describe why `options` find no packet in `recording`, which is read again."""
    rate_hz, format = recording.sample_rate_hz, require_format(recording.sample_format)
    if not len(head := _read_excerpt(recording, 0)):
        return "it contains no samples"
    waterfall = Waterfall()
    chunks = waterfall.wrap_recording(recording).iter_chunks()
    if not sum(bool(np.any(chunk != head[0])) for chunk in chunks):
        return "all samples are equal, so the receiver delivered no signal"
    burst = waterfall.find_strongest_burst()
    start = burst[0] if burst else 0
    excerpt = _read_excerpt(recording, start) if start else head

    evidence = format_check.find_wrong_format_evidence(head, format)
    if not evidence and (options.sf or options.bandwidth_hz or options.channels_hz):
        prefix = _iter_range(recording, 0, _SEARCH_SAMPLES)
        packet = _find_packet([excerpt], rate_hz) or _find_packet(prefix, rate_hz)
    else:
        packet = None
    others = _list_formats(recording, options, head)
    mismatch = format_check.detect_format_mismatch(head, format)
    if not (evidence or mismatch):  # The top bytes of a wider format are an aliased copy.
        others = [other for other in others if other.sample_bytes < format.sample_bytes]
    for other, offset in product(others, dict.fromkeys((start, 0))):
        samples = _reinterpret_excerpt(recording, options, other, offset)
        candidate = _find_packet([samples], rate_hz, options.sf, options.bandwidth_hz)
        if candidate and not (packet and packet.snr_db >= candidate.snr_db):
            return _format_remedy(other, format)
    # A signal near full scale is not listed as plausible in any format.
    if (
        mismatch
        and not packet
        and (remedy := find_better_format(excerpt[:_FORMAT_SAMPLES], recording, 0.0))
    ):
        return remedy
    if evidence:
        names = [other.name for other in others]
        return (
            f"its samples are not {format.name}, since {evidence}; check `format`"
            + f" (they are plausible as {' or '.join(names[:3])})" * bool(names)
        )
    if packet:
        return (
            f"it contains packets with other settings, such as {_format_packet(packet)}; "
            "omit or correct `sf`, `bandwidth_hz` and `channels_hz`"
        )

    has_chirps = _detect_chirps(excerpt, rate_hz)
    if not (burst or has_chirps or waterfall.has_wideband_signal()):
        if mismatch:
            return f"the cause is unknown, but `format={format.name}` is doubtful, since {mismatch}"
        return (
            "no modulated signal stands out from the noise, so the cause is unknown: the device "
            "may have been idle, outside the recorded band, or too weak"
        )
    if remedy := _find_other_scale(excerpt, rate_hz, options):
        return remedy
    if has_chirps:
        return (
            "it contains LoRa-like chirps, but no complete preamble; the recording may start after "
            "the preamble, or have an unusual sample rate or bandwidth"
        )
    signal = (
        f"a burst near {start / rate_hz:.2f} s, {burst[1]:.0f} dB above the noise" if burst else ""
    )
    return (
        f"it contains {signal or 'a continuous signal'}, which is not recognized as LoRa; "
        "the cause is unknown"
    )


def find_better_format(samples: Array, recording: Recording, snr_db: float) -> str | None:
    """Describe a format in which the packet in `samples` has a far higher SNR than `snr_db`."""
    format = require_format(recording.sample_format)
    raw, best, best_snr_db = format.encode_samples(samples), None, snr_db + _MIN_FORMAT_GAIN_DB
    for other in (other for other in format_check.CANDIDATE_FORMATS if other.name != format.name):
        packet = _find_packet([other.decode_samples(raw)], recording.sample_rate_hz)
        if packet and packet.snr_db > best_snr_db:
            best, best_snr_db = other, packet.snr_db + _MIN_FORMAT_GAIN_DB
    return _format_remedy(best, format) if best else None


def find_burst_start(recording: Recording) -> int | None:
    """Return the start sample of the strongest burst of energy, if there is one."""
    waterfall = Waterfall()
    for chunk in recording.iter_chunks():
        waterfall.add_chunk(chunk)
    burst = waterfall.find_strongest_burst()
    return burst[0] if burst else None


def _list_formats(recording: Recording, options: ReadOptions, head: Array) -> list[SampleFormat]:
    format = require_format(recording.sample_format)
    if format.name == "cf64" and recording.n_samples:  # Decoding it has lost bits.
        with suppress(ChirpmarkError):
            single = require_format("cf32")
            raw = _reinterpret_excerpt(recording, options, single, 0).tobytes()
            return format_check.list_plausible_formats(raw, exclude=format)
    return format_check.list_plausible_formats(format.encode_samples(head), exclude=format)


def _reinterpret_excerpt(
    recording: Recording, options: ReadOptions, other: SampleFormat, start: int
) -> Array:
    """Decode the bytes from sample `start` on as the format `other`."""
    format = require_format(recording.sample_format)
    start -= start % 8  # A multiple of every format's sample size.
    if format.name == "cf64" and recording.n_samples:
        reopened = open_recording(recording.name, replace(options, format=other.name))
        return _read_excerpt(reopened, start * format.sample_bytes // other.sample_bytes)
    stop = start + _EXCERPT_SAMPLES * other.sample_bytes // format.sample_bytes
    raw = b"".join(map(format.encode_samples, _iter_range(recording, start, stop)))
    return other.decode_samples(raw)


def _find_other_scale(excerpt: Array, rate_hz: float, options: ReadOptions) -> str | None:
    """Search at other sample rates and bandwidths. The samples determine only their ratio."""
    rates_hz = [1e3 * khz for khz in _RATES_KHZ if 1e3 * khz != rate_hz]
    remedies = []
    for bandwidth_hz in SUB_GHZ_BANDWIDTHS_HZ + WIDEBAND_BANDWIDTHS_HZ:
        is_new = bandwidth_hz not in DEFAULT_BANDWIDTHS_HZ
        if is_new and (packet := _find_packet([excerpt], rate_hz, None, bandwidth_hz)):
            remedies.append(
                f"{_format_packet(packet)}, found with `bandwidth_hz={bandwidth_hz:.0f}`"
            )
            break
    for searched_hz, other_hz in product((options.bandwidth_hz or 125e3, None), rates_hz):
        if packet := _find_packet([excerpt], other_hz, None, searched_hz):
            remedies.append(
                f"{_format_packet(packet)}, found with `sample_rate_hz={other_hz:.0f}` (the true "
                "rate and bandwidth may both be a multiple or a fraction of these)"
            )
            break
    return f"it contains {'; or '.join(remedies)}" if remedies else None


def _detect_chirps(samples: Array, rate_hz: float) -> bool:
    """Whether some LoRa chirp rate concentrates the strongest windows' energy into a tone.

    The peak after dechirping is compared with the peaks without it and with the opposite slope.
    """
    samples = np.where(np.abs(samples) < 1e10, samples, 0)
    for octave in range(-12, 2):  # SF12 at 62.5 kHz to SF5 at 500 kHz, as bandwidth² / 2^SF.
        slope = 250e3**2 / 16 * 2.0**octave / rate_hz**2
        length = round(np.sqrt(_CHIRP_TIME_BANDWIDTH / slope))
        if not 32 <= length <= len(samples) // 4:
            continue
        windows = samples[: min(len(samples) // length, 256) * length].reshape(-1, length)
        windows = windows - windows.mean(axis=1, keepdims=True)
        windows = windows[np.argsort(np.linalg.norm(windows, axis=1))[-12:]]
        chirp = np.exp(1j * np.pi * slope * np.arange(length) ** 2)
        plain, up, down = (
            np.median(np.abs(np.fft.fft(windows * reference)).max(axis=1)) ** 2
            for reference in (1, chirp.conj(), chirp)
        )
        if max(up, down) > _MIN_DECHIRP_GAIN * max(plain, min(up, down)):
            return True
    return False


def _find_packet(
    chunks: Iterable[Array],
    rate_hz: float,
    sf: int | None = None,
    bandwidth_hz: float | None = None,
) -> Packet | None:
    """Return the first packet that has a complete preamble and delimiter."""
    with suppress(ChirpmarkError):  # The settings may not fit the sample rate.
        packets = find_packets(chunks, rate_hz, sf=sf, bandwidth_hz=bandwidth_hz, n_symbols=1)
        return next(filter(_is_complete, packets), None)
    return None


def _is_complete(packet: Packet) -> bool:
    return packet.sfd_sample is not None and packet.n_upchirps >= _MIN_UPCHIRPS


def _format_remedy(actual: SampleFormat, declared: SampleFormat) -> str:
    return f"its samples are {actual.name}, not {declared.name}; set `format={actual.name}`"


def _format_packet(packet: Packet) -> str:
    offset = f"{round(packet.offset_hz / 1e3):+} kHz from the center"
    return f"SF{packet.sf} at {packet.bandwidth_hz / 1e3:g} kHz, {offset}"


def _read_excerpt(recording: Recording, start: int) -> Array:
    chunks = _iter_range(recording, start, start + _EXCERPT_SAMPLES)
    return np.concatenate([np.empty(0, np.complex64), *chunks])


def _iter_range(recording: Recording, start: int, stop: int) -> Iterator[Array]:
    offset = 0
    for chunk in recording.iter_chunks():
        if offset + len(chunk) > start:
            yield chunk[max(0, start - offset) : stop - offset]
        offset += len(chunk)
        if offset >= stop:
            return
