"""Error rates and scaling of `chirpmark.Verifier`.

python benchmarks/phase_verification.py heltec DIRECTORY...   one directory for each recording
python benchmarks/phase_verification.py week                  a simulated week (minutes)
python benchmarks/phase_verification.py impostors             simulated impostors
python benchmarks/phase_verification.py scale                 cost and memory
"""

import argparse
import copy
import itertools
import resource
import time
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from chirpmark.core.types import Radio
from chirpmark.lora.network import SimulatedNetwork, Transmission
from chirpmark.lora.network_samples import simulate_isolated_packets
from chirpmark.monitor.measurement import Measurement, measure_samples
from chirpmark.monitor.verifier import MAX_LEARNING_PACKETS, Verifier

HELTEC = Radio(7, 250e3, 250e3, "auto")
SAMPLE_RATE_HZ = 250e3
WEEK = SimulatedNetwork(
    duration_s=7 * 86_400,
    interval_s=600,
    spreading_factors=(7, 8, 9),
    snr_db=(5, 35),
    receiver_drift_ppm=2,
)
TRUSTED_ROUNDS = 30

type Stream = list[tuple[float, Measurement | str]]
type Packets = list[tuple[Transmission, Measurement | str]]


def measure_heltec(directory: Path) -> dict[str, Stream]:
    """Return each board's bursts, with the times in their file names."""
    streams = defaultdict(list)
    for file in sorted(directory.glob("*/*.cfile")):
        time_s = datetime.strptime(file.stem[-19:], "%Y-%m-%d_%H-%M-%S").timestamp()
        measurement = measure_samples(np.fromfile(file, np.complex64), HELTEC)
        streams[file.parent.name].append((time_s, measurement))
    return streams


def score_streams(streams: dict[str, Stream], *, use_cfo: bool) -> str:
    """Follow each board with its own verifier, with another board's burst after each of its own."""
    rng, genuine, flagged = np.random.default_rng(0), Counter(), defaultdict(list)
    for board, stream in streams.items():
        verifier = Verifier(use_cfo=use_cfo)
        impostors = itertools.cycle(sorted(streams.keys() - {board}))
        for index, (time_s, measurement) in enumerate(stream):
            status = verifier.verify_measurement(measurement, board, time_s).status
            if index < MAX_LEARNING_PACKETS:
                continue
            genuine[status] += 1 / sum(len(s) - MAX_LEARNING_PACKETS for s in streams.values())
            impostor = next(impostors)
            _, forged = streams[impostor][rng.integers(len(streams[impostor]))]
            status = verifier.verify_measurement(forged, board, time_s + 0.5).status
            flagged[tuple(sorted([board, impostor]))].append(status == "mismatch")
    pair = min(flagged, key=lambda pair: np.mean(flagged[pair]))
    return (
        f"{np.concatenate(list(flagged.values())).mean():.3f} | {genuine['mismatch']:.3f} | "
        f"{genuine['match']:.3f} | {' and '.join(pair)}: {np.mean(flagged[pair]):.2f}"
    )


def report_heltec(directories: list[Path]) -> None:
    print(
        "| recording | CFO | impostor mismatch | genuine mismatch | genuine match | closest pair |"
    )
    print("|---" * 6 + "|")
    for directory in directories:
        streams = measure_heltec(directory)
        for use_cfo in True, False:
            print(f"| {directory.name} | {use_cfo} | {score_streams(streams, use_cfo=use_cfo)} |")


def measure_network(network: SimulatedNetwork) -> Packets:
    """Detect, decode and measure each packet from its samples."""
    packets = []
    for truth, samples in simulate_isolated_packets(network, SAMPLE_RATE_HZ, padding_symbols=1):
        radio = Radio(truth.sf, truth.bandwidth_hz, SAMPLE_RATE_HZ, "auto")
        packets.append((truth, measure_samples(samples, radio, truth.channel_hz)))
    return packets


def report_week(packets: Packets) -> None:
    verifier, statuses, alert_count = Verifier(), defaultdict(Counter), 0
    for truth, measurement in packets:
        result = verifier.verify_measurement(measurement, truth.address, truth.time_s)
        statuses[min(int(truth.snr_db - 5) // 5, 5) * 5 + 5][result.status] += 1
        alert_count += result.alert
    print(f"{len(packets)} genuine packets, {alert_count} with an alert")
    for snr_db, counts in sorted(statuses.items()):
        print(f"{snr_db} to {snr_db + 5} dB: {dict(sorted(counts.items()))}")


def copy_cfo(packet: Measurement | str, truth: Transmission, error: float) -> Measurement | str:
    """Move a measured carrier to where a crystal with the relative `error` would put it."""
    if isinstance(packet, str):
        return packet
    shift_hz = (error - truth.crystal_error) * truth.channel_hz
    return replace(packet, carrier_hz=packet.carrier_hz + shift_hz)


def count_packets_to_alert(packets: Packets, *, copies_cfo: bool) -> list[float]:
    """For every ordered pair of sensors, count the impostor's packets until the first alert."""
    addresses = sorted({truth.address for truth, _ in packets})
    trusted, attacked = (
        packets[: TRUSTED_ROUNDS * len(addresses)],
        packets[TRUSTED_ROUNDS * len(addresses) :],
    )
    counts = []
    for victim in addresses:
        trained = Verifier()
        for truth, packet in trusted:
            if truth.address == victim:
                trained.verify_measurement(packet, victim, truth.time_s)
                last_error = truth.crystal_error
        for impostor in set(addresses) - {victim}:
            verifier, count, error = copy.deepcopy(trained), 0, last_error
            for truth, packet in (p for p in attacked if p[0].address in (victim, impostor)):
                if truth.address == victim:
                    error = truth.crystal_error
                else:
                    count += 1
                    packet = copy_cfo(packet, truth, error) if copies_cfo else packet
                if verifier.verify_measurement(packet, victim, truth.time_s).alert:
                    break
            else:
                count = np.inf
            counts.append(count)
    return counts


def score_takeover(packets: Packets, *, copies_cfo: bool) -> str:
    """Give the next sensor nine tenths of each address's traffic, then test both radios."""
    streams = defaultdict(list)
    for truth, packet in packets:
        streams[truth.address].append((truth, packet))
    matches = Counter()
    for victim, impostor in itertools.pairwise([*streams, next(iter(streams))]):
        verifier, forgeries = Verifier(), itertools.cycle(streams[impostor])
        for index, (truth, packet) in enumerate(streams[victim]):
            is_scored = index >= len(streams[victim]) - 10
            status = verifier.verify_measurement(packet, victim, truth.time_s).status
            matches["genuine", status == "match"] += is_scored
            for delay_s in range(60, 600, 60) if index >= TRUSTED_ROUNDS else ():
                forged_truth, forged = next(forgeries)
                error = truth.crystal_error + (not copies_cfo) * (
                    streams[impostor][0][0].crystal_error - streams[victim][0][0].crystal_error
                )
                forged = copy_cfo(forged, forged_truth, error)
                status = verifier.verify_measurement(forged, victim, truth.time_s + delay_s).status
                matches["impostor", status == "match"] += is_scored
    return ", ".join(
        f"{name} match {matches[name, True] / (matches[name, True] + matches[name, False]):.3f}"
        for name in ("genuine", "impostor")
    )


def report_impostors(mixed: Packets, at_25_db: Packets) -> None:
    for name, packets, copies_cfo, limit in (
        ("own CFO, 5 to 35 dB", mixed, False, 3),
        ("copied CFO, 25 dB", at_25_db, True, 10),
    ):
        counts = np.array(count_packets_to_alert(packets, copies_cfo=copies_cfo))
        print(
            f"{name}: {np.sum(counts <= limit)} of {len(counts)} pairs caught within {limit} "
            f"packets, median {np.median(counts):g}"
        )
        print(f"  at 90% of the traffic: {score_takeover(at_25_db, copies_cfo=copies_cfo)}")


def report_scale() -> None:
    network = SimulatedNetwork(sensor_count=1, duration_s=100, channels_hz=(868.1e6,))
    measurements = [packet for _, packet in measure_network(network)]
    clock = itertools.count()

    def send_packets(verifier: Verifier, address_count: int, count: int) -> float:
        start_s = time.process_time()
        for index in itertools.islice(clock, count):
            packet = measurements[index // address_count % len(measurements)]
            verifier.verify_measurement(packet, f"{index % address_count:08X}", index)
        return (time.process_time() - start_s) / count

    verifier, sizes = Verifier(), []
    for count in 10_000, 90_000:
        few_s = send_packets(verifier, 10, count)
        sizes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"Peak memory after 100,000 packets over that after 10,000: {sizes[1] / sizes[0]:.3f}")

    verifier = Verifier()
    send_packets(verifier, 10_000, 100_000)
    many_s = send_packets(verifier, 10_000, 10_000)
    print(f"CPU time of a packet at 10,000 addresses over that at 10: {many_s / few_s:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=["heltec", "week", "impostors", "scale"])
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=0, help="Selects the simulated sensors.")
    arguments = parser.parse_args()
    week = replace(WEEK, seed=arguments.seed)
    hours = replace(week, duration_s=2 * TRUSTED_ROUNDS * week.interval_s)
    match arguments.suite:
        case "heltec":
            report_heltec(arguments.directories)
        case "week":
            report_week(measure_network(week))
        case "impostors":
            at_25_db = replace(hours, snr_db=(25, 25))
            report_impostors(measure_network(hours), measure_network(at_25_db))
        case "scale":
            report_scale()


if __name__ == "__main__":
    main()
