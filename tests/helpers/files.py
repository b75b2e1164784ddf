"""Simulated files for the tests of readers, data sets and the commands that read them."""

import json

import h5py
import numpy as np
import typer
from typer.testing import CliRunner

from chirpmark.cli.extract import extract
from chirpmark.cli.inspect import inspect
from chirpmark.io.burst_file import BURST_DTYPE, BurstTable, RecordingInfo, open_burst_file
from helpers.packets import PacketSpec, encode_samples, synthesize_recording, synthesize_waveform

RATE_HZ = 1e6
PACKET_INTERVAL = 40_000
RADIO_FLAGS = ("--sample-rate", "1M", "--sf", "7", "--bandwidth", "125k")

_app = typer.Typer()
_app.command()(extract)
_app.command()(inspect)


def invoke_cli(*arguments):
    """Run a command in this process. A `ChirpmarkError` propagates."""
    return CliRunner().invoke(_app, list(map(str, arguments)), catch_exceptions=False)


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def create_packet_specs(*offsets_hz, **settings):
    """A packet at each offset, starting at 5,000 and then every `PACKET_INTERVAL` samples."""
    return [
        PacketSpec(5000 + PACKET_INTERVAL * i, offset_hz=hz, **settings)
        for i, hz in enumerate(offsets_hz)
    ]


def write_recording(path, specs, *, seed=0, format=None, rate_hz=RATE_HZ, n_samples=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = synthesize_recording(specs, rate_hz, n_samples, seed=seed, noise_rms=0.05)
    encode_samples(samples, format or path.suffix[1:]).tofile(path)
    return path


def generate_noise(*shape, seed=0):
    components = np.random.default_rng(seed).uniform(-0.9, 0.9, (*shape, 2))
    return components.astype(np.float32).view(np.complex64)[..., 0]


def generate_preambles(*offsets_hz):
    """Bursts of eight SF7 up-chirps at 1 MS/s, with weak noise."""
    n = np.arange(8192)
    tones = np.exp(2j * np.pi * np.outer(offsets_hz, n) / RATE_HZ)
    bursts = (
        tones * synthesize_waveform(PacketSpec(0), n, RATE_HZ)
        + generate_noise(len(offsets_hz), 8192) / 20
    )
    return bursts.astype(np.complex64)


def write_shen(path, bursts, labels, **columns):
    with h5py.File(path, "w") as file:
        file["data"] = np.hstack([bursts.real, bursts.imag]).astype(np.float64)
        file["label"] = np.asarray(labels, float)
        file.update(columns)
    return path


def create_burst_table(label, count, *, seed=0, sf=7, n_symbols=8, cfo_hz=0.0):
    """The bursts of one recording, with samples `generate_noise(count, length, seed=seed)`."""
    length = n_symbols * 8 << sf
    table = np.zeros(count, BURST_DTYPE)
    table["first_sample"] = table["start_sample"] = np.arange(count) * length
    table["sf"], table["bandwidth_hz"], table["n_symbols"] = sf, 125e3, n_symbols
    table["cfo_hz"] = table["offset_hz"] = cfo_hz
    table["channel_hz"] = table["time_s"] = np.nan
    recording = RecordingInfo(f"{label}.cu8", label, f"{label}{seed}", RATE_HZ, 868e6, False)
    return BurstTable([recording], table, generate_noise(count, length, seed=seed).ravel())


def read_index(path):
    """The tables of a burst file, without its samples."""
    with open_burst_file(path) as bursts:
        return BurstTable(bursts.recordings, bursts.table)
