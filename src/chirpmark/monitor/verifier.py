"""Verification of the address that a packet claims, against that address's earlier packets."""

import math
import os
import time
from collections import OrderedDict
from dataclasses import replace
from typing import Self

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Radio
from chirpmark.core.validation import require_choice, require_int, require_number
from chirpmark.extraction.decoding import DecodeResult
from chirpmark.monitor import cfo_tracker
from chirpmark.monitor.cfo_tracker import CfoComparison, CfoTracker, get_elapsed_s
from chirpmark.monitor.measurement import Measurement, measure_result, measure_samples
from chirpmark.monitor.profile import Profile, SharedState, Status, Verification
from chirpmark.monitor.state import StateFile
from chirpmark.monitor.step_filter import StepComparison, StepFilter

MAX_LEARNED_PROFILES = 10_000
MAX_LEARNING_PROFILES = 10_000
MIN_LEARNING_PACKETS, MAX_LEARNING_PACKETS = 10, 20
MAX_ADDRESS_LENGTH = 256

# Limits on the step response's z-score. During an alert, only the closest matches are learned from.
_MATCH_Z_SCORE, _MISMATCH_Z_SCORE, _ALERT_UPDATE_Z_SCORE = 2.0, 2.6, 1.0
# Evidence in nats. One test of one packet cannot raise an alert, but both tests together can.
_MAX_TEST_EVIDENCE, _SMALL_STEP_EVIDENCE, _MAX_EVIDENCE = 6.0, 2.5, 14.0
_MATCH_EVIDENCE = -0.5
_FRAME_COUNTER_MODULUS = 1 << 16


class Verifier:
    """Checks whether each packet comes from the transmitter that has been using its address.

    It needs no training. An address's first 10 packets, or 20 if they are weak, are trusted and
    form its profile: its PLL step response and its carrier frequency offset (CFO). Matching packets
    then track the profile through drift.

    Parameters
    ----------
    state_path : path, optional
        A SQLite file that keeps the profiles and the history. By default, nothing is stored.
    use_cfo : bool, default=True
        If false, only the step response is tested.

    Attributes
    ----------
    profiles : dict of str to Profile

    Examples
    --------
    >>> verifier = chirpmark.Verifier()
    >>> radio = chirpmark.Radio(sf=7, sample_rate_hz=1e6, symbols="auto")
    >>> verifier.verify(samples, radio, address="015F0832", time_s=12.5).status
    'learning'
    """

    def __init__(
        self, state_path: str | os.PathLike[str] | None = None, use_cfo: bool = True
    ) -> None:
        require_choice("use_cfo", use_cfo, True, False)
        self.use_cfo = use_cfo
        self.store = None if state_path is None else StateFile(state_path)
        self._load_state()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Commit and close the state file, if there is one."""
        if self.store:
            self.store.commit()
            self.store.close()

    def verify(
        self,
        samples: Array,
        radio: Radio,
        address: str,
        time_s: float | None = None,
        *,
        center_hz: float = 0.0,
        frame_counter: int | None = None,
    ) -> Verification:
        """Verify one packet, and update the profile of `address`.

        Parameters
        ----------
        samples : complex, shape (sample,)
            A burst of `radio`, or a recording of one whole packet, which is then decoded.
        radio : Radio
            The packet's spreading factor, bandwidth and sample rate, and a burst's symbols.
        address : str
        time_s : float, optional
            When the packet was received. Defaults to the system clock.
        center_hz : float, default=0
            The frequency at 0 Hz of `samples`. It is needed only if it varies between packets.
        frame_counter : int, optional

        Returns
        -------
        Verification
        """
        require_number("center_hz", center_hz, -1e11, 1e11)
        measurement = measure_samples(samples, radio, center_hz)
        verification = self.verify_measurement(measurement, address, time_s, frame_counter)
        if self.store:
            self.store.commit()
        return verification

    def verify_result(self, result: DecodeResult, address: str, time_s: float) -> Verification:
        """`verify` for a packet that was decoded with `PACKET_OPTIONS`. It does not commit."""
        frame_counter = result.packet.link.frame_counter if result.packet else None
        return self.verify_measurement(measure_result(result), address, time_s, frame_counter)

    def verify_measurement(
        self,
        packet: Measurement | str,
        address: str,
        time_s: float | None = None,
        frame_counter: int | None = None,
    ) -> Verification:
        """`verify` for the result of `measure_samples`. It does not commit."""
        time_s = time.time() if time_s is None else time_s
        _validate_claim(address, time_s, frame_counter)
        if self.store and self.store.was_edited():
            self._load_state()
        time_s, profile = float(time_s), self.profiles.get(address)
        if reason := self._find_obstacle(packet, profile):
            result = Verification("inconclusive", bool(profile and profile.alert), None, reason)
        else:
            assert isinstance(packet, Measurement)
            result = self._process_packet(packet, address, time_s)
            profile = self.profiles[address]
        if profile and frame_counter is not None:
            result = _check_frame_counter(profile, int(frame_counter), result)
        if self.store and profile:
            snr_db = None if isinstance(packet, str) else packet.snr_db
            self.store.save_profile(address, profile.to_arrays())
            self.store.save_shared(self.shared.to_arrays())
            self.store.add_history(
                address, time_s, result.status, result.alert, result.distance, result.cfo_hz, snr_db
            )
        return result

    def mark_unknown_gap(self) -> None:
        """Allow for a day of drift before the next packet, since the true gap is unknown."""
        self.shared.gap_s += cfo_tracker.LONG_GAP_S
        if self.store:
            self.store.save_shared(self.shared.to_arrays())

    def _load_state(self) -> None:
        stored = self.store.load_profiles() if self.store else {}
        self.profiles = {address: Profile.from_arrays(arrays) for address, arrays in stored.items()}
        self.shared = SharedState.from_arrays(self.store.load_shared() if self.store else {})
        learning = [(p.last_time_s, name) for name, p in self.profiles.items() if not p.is_learned]
        # Least recently heard first.
        self._learning = OrderedDict.fromkeys(address for _, address in sorted(learning))

    def _find_obstacle(self, packet: Measurement | str, profile: Profile | None) -> str | None:
        """Return why `packet` can be neither learned from nor compared, if so."""
        if isinstance(packet, str):
            return packet
        is_full = len(self.profiles) - len(self._learning) >= MAX_LEARNED_PROFILES
        if is_full and not (profile and profile.is_learned):
            return f"the limit of {MAX_LEARNED_PROFILES} learned addresses is reached"
        if profile and packet.bandwidth_hz != profile.bandwidth_hz:
            return f"the profile is for a bandwidth of {profile.bandwidth_hz / 1e3:g} kHz"
        if profile and packet.response.rate != profile.step.rate:
            rate = "one sample" if profile.step.rate == 1 else "two or more samples"
            return f"the profile is for {rate} per chip"
        return None

    def _process_packet(self, packet: Measurement, address: str, time_s: float) -> Verification:
        clock_s = time_s + self.shared.gap_s
        profile = self.profiles.get(address)
        if profile is None:
            if len(self._learning) >= MAX_LEARNING_PROFILES:
                evicted, _ = self._learning.popitem(last=False)
                del self.profiles[evicted]
                if self.store:
                    self.store.delete_profile(evicted)
            step = StepFilter.from_measurement(packet, clock_s)
            cfo = CfoTracker.from_measurement(self._remove_drift(packet), clock_s)
            profile = self.profiles[address] = Profile(
                packet.bandwidth_hz, step, cfo, time_s, time_s
            )
            self._learning[address] = None
            result = Verification("learning", False, None, "the address is new")
        else:
            profile.packet_count, profile.last_time_s = profile.packet_count + 1, time_s
            process = self._test_packet if profile.is_learned else self._learn_packet
            result = process(profile, packet, address, clock_s)
        packet = self._remove_drift(packet)
        hop_hz = profile.cfo.compare_carrier(packet, clock_s).hop_hz
        channel_hz = profile.cfo.current.channel_hz + hop_hz
        return replace(result, cfo_hz=packet.carrier_hz - channel_hz, channel_hz=channel_hz)

    def _learn_packet(
        self, profile: Profile, packet: Measurement, address: str, clock_s: float
    ) -> Verification:
        elapsed_s = get_elapsed_s(profile.step.time_s, clock_s)
        is_weak = profile.step.compare_response(packet.response, 0).is_weak
        profile.step.update_state(packet.response, elapsed_s, clock_s)
        profile.cfo.learn_raster(self._remove_drift(packet), clock_s)
        profile.cfo.accept_packet(self._remove_drift(packet), clock_s, is_confirmed=True)
        self._learning.move_to_end(address)
        if profile.packet_count >= (MAX_LEARNING_PACKETS if is_weak else MIN_LEARNING_PACKETS):
            profile.is_learned = True
            del self._learning[address]
        reason = f"packet {profile.packet_count} of at most {MAX_LEARNING_PACKETS} is trusted"
        return Verification("learning", False, None, reason)

    def _test_packet(
        self, profile: Profile, packet: Measurement, address: str, clock_s: float
    ) -> Verification:
        elapsed_s = get_elapsed_s(profile.step.time_s, clock_s)
        step = profile.step.compare_response(packet.response, elapsed_s)
        status, reason = _classify_step(step)
        cfo = self._compare_carrier(profile, packet, address, clock_s, status)
        evidence = min(max(step.z_score, 0) ** 2 / 2 - _MATCH_Z_SCORE**2 / 2, _MAX_TEST_EVIDENCE)
        evidence = max(evidence, _MATCH_EVIDENCE)

        if self.use_cfo and not cfo.is_consistent:
            is_small = abs(cfo.error_hz) < cfo_tracker.SMALL_STEP_HZ
            evidence = max(evidence, 0) + (_SMALL_STEP_EVIDENCE if is_small else _MAX_TEST_EVIDENCE)
            conjunction = "and" if status == "mismatch" else "but"
            reason = f"{reason}, {conjunction} the CFO differs by {cfo.error_hz:+.0f} Hz"
            is_step = status != "mismatch" and step.z_score <= _MATCH_Z_SCORE
            if is_step and profile.cfo.follow_step(self._remove_drift(packet), clock_s):
                reason += ", a lasting step that is now relearned"
                evidence = -math.inf
            status = "mismatch"
        elif status == "match" or (status == "inconclusive" and step.is_weak):
            max_z_score = _ALERT_UPDATE_Z_SCORE if profile.alert else _MATCH_Z_SCORE
            is_confirmed = status == "match" and step.z_score <= max_z_score
            if is_confirmed:
                profile.step.update_state(packet.response, elapsed_s, clock_s)
            if cfo.is_consistent:
                self.shared.drift.update_offset(address, clock_s, cfo)
            profile.cfo.accept_packet(
                self._remove_drift(packet), clock_s, is_confirmed=is_confirmed
            )

        profile.evidence = min(max(profile.evidence + evidence, 0.0), _MAX_EVIDENCE)
        squares = step.statistic + self.use_cfo * cfo.z_score**2
        distance = math.sqrt(squares / (step.expectation + self.use_cfo))
        return Verification(status, profile.alert, distance, reason)

    def _compare_carrier(
        self, profile: Profile, packet: Measurement, address: str, clock_s: float, status: Status
    ) -> CfoComparison:
        """Compare the carrier, after any change of track or of the receiver that explains it."""
        comparison = profile.cfo.compare_carrier(self._remove_drift(packet), clock_s)
        if status == "match" and not comparison.is_consistent:
            profile.cfo.restore_track(self._remove_drift(packet), clock_s)
            comparison = profile.cfo.compare_carrier(self._remove_drift(packet), clock_s)
        if status != "mismatch" and not comparison.is_consistent:
            self.shared.drift.vote_for_step(address, clock_s, comparison)
            comparison = profile.cfo.compare_carrier(self._remove_drift(packet), clock_s)
        return comparison

    def _remove_drift(self, packet: Measurement) -> Measurement:
        return replace(packet, carrier_hz=packet.carrier_hz - self.shared.drift.offset_hz)


def _validate_claim(address: str, time_s: float, frame_counter: int | None) -> None:
    if not isinstance(address, str) or not 0 < len(address) <= MAX_ADDRESS_LENGTH:
        raise ChirpmarkError(
            f"address must be a string of 1 to {MAX_ADDRESS_LENGTH} characters; "
            f"got {address!r:.80}."
        )
    require_number("time_s", time_s, -1e12, 1e12)
    if frame_counter is not None:
        require_int("frame_counter", frame_counter, 0, np.iinfo(np.uint32).max)


def _classify_step(step: StepComparison) -> tuple[Status, str]:
    if step.z_score > _MISMATCH_Z_SCORE:
        return "mismatch", "the step response differs"
    if step.is_weak:
        return "inconclusive", "the packet is too weak to confirm its step response"
    if step.z_score > _MATCH_Z_SCORE:
        return "inconclusive", "the step response is borderline"
    return "match", "the step response matches"


def _check_frame_counter(profile: Profile, counter: int, result: Verification) -> Verification:
    """Report a counter that did not advance, and store it unless the packet mismatches."""
    previous = profile.frame_counter
    if result.status != "mismatch" and result.cfo_hz is not None:
        profile.frame_counter = counter
    if previous is None:
        return result
    advance = (counter - previous) % _FRAME_COUNTER_MODULUS
    if 0 < advance < _FRAME_COUNTER_MODULUS // 2:
        return result
    status = "receding" if advance else "repeated"
    reason = f"{result.reason}; frame counter {counter} is {status} after {previous}"
    return replace(result, reason=reason, frame_counter_status=status)
