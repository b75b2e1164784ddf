"""What any payload and verification cost, beside the work that they build on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from harness import Row, best_s, one_thread

from chirpmark.core.types import Batch, Radio
from chirpmark.dsp.detect.stream import PacketDetector
from chirpmark.dsp.simulator import draw_impairments, simulate_bursts
from chirpmark.lora.network import SimulatedNetwork
from chirpmark.lora.network_samples import simulate_isolated_packets
from chirpmark.lora.packet import DecodeOptions
from chirpmark.lora.receiver import decode_stream
from chirpmark.monitor.verifier import Verifier
from chirpmark.stages.align import Align
from chirpmark.stages.phase import PhaseFingerprint

SAMPLE_RATE_HZ = 1e6


def time_fingerprint(batch: Batch) -> float:
    stage = PhaseFingerprint()
    stage.fit(Align().transform(batch))
    return best_s(lambda: [stage.transform(Align().transform(chunk)) for chunk in batch.chunks()])


def iter_rows() -> Iterator[Row]:
    rng, radio = np.random.default_rng(0), Radio(symbols=(41, 9, 125, 13, 109, 97, 93, 41))
    devices = [draw_impairments(rng) for _ in range(4)]
    bursts = [simulate_bursts(d, radio, np.arange(64), snr_db=30, rng=rng) for d in devices]
    fixed = Batch(np.vstack(bursts), radio, {"label": np.repeat(list("abcd"), 64)})
    auto = fixed.with_data(fixed.data, replace(radio, symbols="auto"))

    network = SimulatedNetwork(sensor_count=1, duration_s=100)
    packets = list(simulate_isolated_packets(network, SAMPLE_RATE_HZ, padding_symbols=1))

    def decode_packets() -> None:
        for _, samples in packets:
            detector = PacketDetector(SAMPLE_RATE_HZ, sf=7, bandwidth_hz=125e3, n_symbols=0)
            list(decode_stream(detector, detector.process_chunks([samples]), DecodeOptions()))

    def verify_packets() -> None:
        verifier = Verifier()
        for truth, samples in packets:
            verifier.verify(samples, auto.radio, truth.address, truth.time_s)

    with one_thread():
        work = "phase fingerprint with symbols=auto, 256 bursts"
        yield Row(work, "fixed symbols", time_fingerprint(auto), time_fingerprint(fixed))
        work = f"Verifier.verify, {len(packets)} whole packets"
        yield Row(work, "decoding alone", best_s(verify_packets), best_s(decode_packets))
