"""A simulated LoRaWAN network: which sensor transmits what, when, and with which impairments."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chirpmark.core import limits
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_int, require_number
from chirpmark.dsp.simulator import (
    CARRIER_HZ,
    COLD_PLL_EXCESS,
    TransmitterImpairments,
    draw_impairments,
)
from chirpmark.lora.coding import MAX_PAYLOAD_BYTES
from chirpmark.lora.generator import PacketLayout, build_packet_layout
from chirpmark.lora.link import PROTOCOL_SYNC_WORDS, build_lorawan_uplink

EU868_CHANNELS_HZ = tuple(867.1e6 + 200e3 * index for index in range(8))

_DAY_S = 86_400.0
_FIRST_ADDRESS = 0x260B0001
_GUARD_S = 5e-3
_MIN_UPLINK_BYTES = 13
# The temperature difference that changes the PLL as much as a cold start does.
_WARM_UP_KELVIN = 20.0


@dataclass(frozen=True)
class SimulatedNetwork:
    """The parameters of a simulated network of LoRaWAN sensors.

    Parameters
    ----------
    sensor_count : int, default=20
    duration_s : float, default=60
    interval_s : float, default=2
        Each sensor's mean time between uplinks. The sensors take turns. A packet that would collide
        moves to a free channel, or is delayed until there is one.
    channels_hz : sequence of float
        By default, the eight EU868 channels from 867.1 to 868.5 MHz.
    spreading_factors : sequence of int, default=(7,)
        Each packet uses one of them, at random.
    bandwidth_hz : float, default=125e3
    payload_length : int, default=20
        Bytes of each PHY payload, at least 13. All but the frame header are random.
    snr_db : (float, float), default=(25, 35)
        The range of the sensors' in-band SNRs. Packets vary by 1 dB RMS, within this range.
    temperature_swing_k : float, default=10
        Peak-to-peak amplitude of the daily temperature cycle, which moves each sensor's crystal by
        -0.1 to -0.4 ppm per kelvin, and scales its PLL step response.
    receiver_drift_ppm : float, default=0
        Peak-to-peak amplitude of the daily cycle of the receiver's crystal.
    impostor_start_s : float, optional
        From this time, another radio also transmits under the first sensor's address.
    impostor_packets : int, default=1
        The impostor's packets in each interval.
    impostor_copies_cfo : bool, default=False
        The impostor has the first sensor's carrier frequency offset (CFO) at all times.
    seed : int, default=0
        Selects the sensors and the impostor.
    traffic_seed : int, default=0
        Selects their packets' times, channels and payloads, and the noise.
    """

    sensor_count: int = 20
    duration_s: float = 60.0
    interval_s: float = 2.0
    channels_hz: Sequence[float] = EU868_CHANNELS_HZ
    spreading_factors: Sequence[int] = (7,)
    bandwidth_hz: float = 125e3
    payload_length: int = 20
    snr_db: tuple[float, float] = (25.0, 35.0)
    temperature_swing_k: float = 10.0
    receiver_drift_ppm: float = 0.0
    impostor_start_s: float | None = None
    impostor_packets: int = 1
    impostor_copies_cfo: bool = False
    seed: int = 0
    traffic_seed: int = 0

    def __post_init__(self) -> None:
        require_int("`sensor_count`", self.sensor_count, 1, limits.MAX_DEVICES)
        require_number("`duration_s`", self.duration_s, 1e-3, 366 * _DAY_S)
        require_number("`interval_s`", self.interval_s, 1e-3, 366 * _DAY_S)
        require_number("`bandwidth_hz`", self.bandwidth_hz, 1e3, 2e6)
        require_int("`payload_length`", self.payload_length, _MIN_UPLINK_BYTES, MAX_PAYLOAD_BYTES)
        require_number("`temperature_swing_k`", self.temperature_swing_k, 0, 100)
        require_number("`receiver_drift_ppm`", self.receiver_drift_ppm, 0, 50)
        require_number("`impostor_start_s`", self.impostor_start_s or 0, 0, self.duration_s)
        require_int("`impostor_packets`", self.impostor_packets, 1, 1000)
        require_int("`seed`", self.seed, 0, 2**32 - 1)
        require_int("`traffic_seed`", self.traffic_seed, 0, 2**32 - 1)
        if not (len(self.channels_hz) and len(self.spreading_factors) and len(self.snr_db) == 2):
            raise ChirpmarkError(
                "`channels_hz` and `spreading_factors` must not be empty, and `snr_db` is a pair."
            )
        require_number("The lower end of `snr_db`", self.snr_db[0], -40, 100)
        require_number("The upper end of `snr_db`", self.snr_db[1], self.snr_db[0], 100)
        for channel_hz in self.channels_hz:
            require_number("Each of `channels_hz`", channel_hz, 1e6, 1e10)
        for sf in self.spreading_factors:
            require_int("Each of `spreading_factors`", sf, 5, 12)

    @property
    def center_hz(self) -> float:
        """The frequency halfway between the outermost channels."""
        return (min(self.channels_hz) + max(self.channels_hz)) / 2


@dataclass(frozen=True)
class Transmission:
    """One simulated packet, with its ground truth.

    `time_s` is the start of the first up-chirp. `device` has the impairments at that time.
    `crystal_error` is relative to the receiver's crystal, and applies to carrier and chip rate.
    """

    time_s: float
    address: str
    frame_counter: int
    is_impostor: bool
    payload: bytes
    sf: int
    bandwidth_hz: float
    channel_hz: float
    crystal_error: float
    snr_db: float
    device: TransmitterImpairments
    layout: PacketLayout

    @property
    def cfo_hz(self) -> float:
        return self.crystal_error * self.channel_hz

    @property
    def end_s(self) -> float:
        return self.time_s + self.layout.end_chips / self.bandwidth_hz / (1 + self.crystal_error)


@dataclass(frozen=True)
class _Radio:
    address: str
    device: TransmitterImpairments
    snr_db: float
    crystal_error_per_kelvin: float
    temperature_phase_rad: float
    is_impostor: bool = False


def iter_transmissions(network: SimulatedNetwork) -> Iterator[Transmission]:
    """Yield the packets of `network` in order of their start, without synthesizing them."""
    sensors = [_draw_radio(network, index) for index in range(network.sensor_count)]
    impostor = _draw_impostor(network, sensors[0])
    rng = np.random.default_rng([network.seed, 1, network.traffic_seed])
    counters = {sensor.address: itertools.count() for sensor in sensors}
    free_from_s = np.zeros(len(network.channels_hz))
    time_s = _GUARD_S
    for radio, slot_start_s, slot_s in _iter_slots(network, sensors, impostor):
        sf, frame_counter = (
            int(rng.choice(network.spreading_factors)),
            next(counters[radio.address]),
        )
        body = b"\x01" + rng.bytes(network.payload_length - 9)
        payload = build_lorawan_uplink(radio.address, frame_counter, body)
        layout = build_packet_layout(
            payload, sf, network.bandwidth_hz, sync_word=PROTOCOL_SYNC_WORDS["lorawan"]
        )
        occupied_s = layout.end_chips / network.bandwidth_hz + _GUARD_S
        slack_s = slot_s - occupied_s if slot_s > occupied_s else slot_s
        time_s = max(slot_start_s + rng.uniform(0, slack_s), time_s, float(free_from_s.min()))
        if time_s >= network.duration_s:
            return
        if time_s + occupied_s > network.duration_s:
            continue
        channel = int(rng.choice(np.flatnonzero(free_from_s <= time_s)))
        free_from_s[channel] = time_s + occupied_s

        day_rad = 2 * np.pi * time_s / _DAY_S
        kelvin = network.temperature_swing_k / 2 * math.sin(day_rad + radio.temperature_phase_rad)
        crystal_error = (radio.device.cfo_hz + rng.normal(0, 1)) / CARRIER_HZ
        crystal_error += radio.crystal_error_per_kelvin * kelvin
        crystal_error -= 1e-6 * network.receiver_drift_ppm / 2 * math.sin(day_rad - 1)
        loop_rad = radio.device.loop_rad * (1 - COLD_PLL_EXCESS * kelvin / _WARM_UP_KELVIN)
        yield Transmission(
            time_s=time_s,
            address=radio.address,
            frame_counter=frame_counter,
            is_impostor=radio.is_impostor,
            payload=payload,
            sf=sf,
            bandwidth_hz=network.bandwidth_hz,
            channel_hz=float(network.channels_hz[channel]),
            crystal_error=crystal_error,
            snr_db=float(np.clip(rng.normal(radio.snr_db, 1), *network.snr_db)),
            device=replace(radio.device, loop_rad=loop_rad),
            layout=layout,
        )


def _iter_slots(
    network: SimulatedNetwork, sensors: list[_Radio], impostor: _Radio
) -> Iterator[tuple[_Radio, float, float]]:
    """Yield each packet's radio, with the start and the length of its time slot."""
    start_s = math.inf if network.impostor_start_s is None else network.impostor_start_s
    extra_count = network.impostor_packets if start_s < math.inf else 0
    turns = [(index / len(sensors), sensor) for index, sensor in enumerate(sensors)]
    turns += [((index + 0.5) / extra_count, impostor) for index in range(extra_count)]
    radios = [radio for _, radio in sorted(turns, key=lambda turn: turn[0])]
    slot_s = network.interval_s / len(radios)
    for index, radio in enumerate(itertools.cycle(radios)):
        if not radio.is_impostor or index * slot_s >= start_s:
            yield radio, index * slot_s, slot_s


def _draw_radio(network: SimulatedNetwork, index: int) -> _Radio:
    rng = np.random.default_rng([network.seed, 0, index])
    return _Radio(
        address=f"{_FIRST_ADDRESS + index:08X}",
        device=draw_impairments(rng),
        snr_db=rng.uniform(*network.snr_db),
        crystal_error_per_kelvin=1e-6 * rng.uniform(-0.4, -0.1),
        temperature_phase_rad=rng.normal(0, 0.3),
    )


def _draw_impostor(network: SimulatedNetwork, victim: _Radio) -> _Radio:
    radio = _draw_radio(network, limits.MAX_DEVICES)
    if network.impostor_copies_cfo:
        device = replace(radio.device, cfo_hz=victim.device.cfo_hz)
        radio = replace(victim, device=device, snr_db=radio.snr_db)
    return replace(radio, address=victim.address, is_impostor=True)
