"""`chirpmark simulate`."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from chirpmark.cli.decode import Force
from chirpmark.cli.options import parse_hz
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.read_options import rename_parameters

if TYPE_CHECKING:
    from chirpmark.core.arrays import Array
    from chirpmark.lora.network import SimulatedNetwork

logger = logging.getLogger(__name__)

_FLAGS = {
    "sensor_count": "--sensors",
    "duration_s": "--duration",
    "interval_s": "--interval",
    "channels_hz": "--channels",
    "spreading_factors": "--sf",
    "bandwidth_hz": "--bandwidth",
    "snr_db": "--snr",
    "sample_rate_hz": "--sample-rate",
    "impostor_start_s": "--impostor",
    "seed": "--seed",
    "traffic_seed": "--traffic-seed",
}


def simulate(
    output: Annotated[
        str, typer.Argument(help="NAME.sigmf-meta, NAME.cu8, or - for cu8 on standard output.")
    ],
    sensors: Annotated[int, typer.Option(metavar="N", help="The number of sensors.")] = 20,
    duration: Annotated[float, typer.Option(metavar="S", help="The length in seconds.")] = 60.0,
    interval: Annotated[
        float, typer.Option(metavar="S", help="Seconds between one sensor's packets.")
    ] = 2.0,
    sf: Annotated[str, typer.Option(metavar="N,...", help="Spreading factors.")] = "7",
    bandwidth: Annotated[str, typer.Option(metavar="HZ", help="The bandwidth.")] = "125k",
    channels: Annotated[
        str | None,
        typer.Option(metavar="HZ,...", help="Default: EU868's eight, 867.1M to 868.5M."),
    ] = None,
    sample_rate: Annotated[str, typer.Option(metavar="HZ", help="The sample rate.")] = "2.4M",
    snr: Annotated[
        str, typer.Option(metavar="LOW:HIGH", help="The range of the sensors' SNRs in dB.")
    ] = "25:35",
    impostor: Annotated[
        float | None,
        typer.Option(metavar="S", help="From this time, an impostor uses the first address too."),
    ] = None,
    copy_cfo: Annotated[
        bool, typer.Option("--copy-cfo", help="The impostor copies that sensor's CFO.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Selects the sensors.")] = 0,
    traffic_seed: Annotated[
        int, typer.Option(metavar="N", help="Selects another recording of the same sensors.")
    ] = 0,
    force: Force = False,
) -> None:
    """Write a simulated recording of a LoRaWAN network, in rtl_sdr's sample format."""
    from chirpmark.lora.network import EU868_CHANNELS_HZ, SimulatedNetwork

    try:
        spreading_factors = [int(text) for text in sf.split(",")]
        snrs_db = [float(text) for text in snr.split(":", 1)]
    except ValueError:
        raise ChirpmarkError(
            f"Expected --sf such as 7,8,9 and --snr such as 5:35; got {sf!r} and {snr!r}."
        ) from None
    channels_hz = channels and [parse_hz(text, "--channels") for text in channels.split(",")]
    try:
        network = SimulatedNetwork(
            sensor_count=sensors,
            duration_s=duration,
            interval_s=interval,
            channels_hz=channels_hz or EU868_CHANNELS_HZ,
            spreading_factors=spreading_factors,
            bandwidth_hz=parse_hz(bandwidth, "--bandwidth"),
            snr_db=(snrs_db[0], snrs_db[-1]),
            impostor_start_s=impostor,
            impostor_copies_cfo=copy_cfo,
            seed=seed,
            traffic_seed=traffic_seed,
        )
        _write_recording(output, network, parse_hz(sample_rate, "--sample-rate"), force)
    except ChirpmarkError as error:
        raise ChirpmarkError(rename_parameters(str(error), _FLAGS)) from None


def _write_recording(
    output: str, network: SimulatedNetwork, sample_rate_hz: float, force: bool
) -> None:
    from chirpmark.core.atomic import atomic_path
    from chirpmark.io.sigmf_annotations import META_SUFFIX, get_sigmf_paths
    from chirpmark.lora.network_samples import simulate_network

    chunks = simulate_network(network, sample_rate_hz)
    total = round(network.duration_s * sample_rate_hz)
    logger.info(
        f"Simulating {network.sensor_count} sensors for {network.duration_s:g} s: cu8 at "
        f"{sample_rate_hz / 1e6:.9g} MS/s, centered on {network.center_hz / 1e6:.9g} MHz, "
        f"{2 * total / 1e6:,.1f} MB."
    )
    if output == "-" and not sys.stdout.isatty():
        _write_cu8(chunks, sys.stdout.buffer, total)
        return
    path = Path(output)
    if path.suffix not in (META_SUFFIX, ".cu8"):
        raise ChirpmarkError(
            f"OUTPUT must end in {META_SUFFIX} or .cu8, or be - and piped; got {output!r}."
        )
    paths = get_sigmf_paths(path) if path.suffix == META_SUFFIX else (path,)
    for existing in filter(Path.exists, () if force else paths):
        raise ChirpmarkError(f"{existing} exists. Use another name, or set --force.")
    with atomic_path(paths[-1], durable=False) as partial, partial.open("wb") as file:
        _write_cu8(chunks, file, total)
    if path.suffix == META_SUFFIX:
        _write_ground_truth(path, network, sample_rate_hz)


def _write_cu8(chunks: Iterable[Array], file: BinaryIO, total: int) -> None:
    from chirpmark.core.progress import track_progress

    with track_progress("Simulating", total, "sample") as advance:
        for chunk in chunks:
            file.write((chunk.view("float32") * 127.5 + 128).clip(0, 255).astype("uint8").data)
            advance(len(chunk))
    file.flush()


def _write_ground_truth(path: Path, network: SimulatedNetwork, sample_rate_hz: float) -> None:
    from chirpmark.io.recordings import Recording
    from chirpmark.io.sigmf_annotations import SigmfAnnotations
    from chirpmark.lora.network import iter_transmissions

    recording = Recording(
        str(path), sample_rate_hz, lambda: iter(()), network.center_hz, sample_format="cu8"
    )
    description = "A simulated LoRaWAN network. The annotations are the transmitted packets."
    annotations = SigmfAnnotations(recording, description)
    for packet in iter_transmissions(network):
        annotations.add_packet(
            start_sample=packet.time_s * sample_rate_hz,
            duration_s=packet.end_s - packet.time_s,
            offset_hz=packet.channel_hz + packet.cfo_hz - network.center_hz,
            bandwidth_hz=packet.bandwidth_hz,
            label=packet.address + " impostor" * packet.is_impostor,
            comment=packet.payload.hex(),
        )
    annotations.save(path)
