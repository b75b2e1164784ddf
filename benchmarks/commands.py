"""Each command as a whole process, on simulated networks at 2.4 MS/s."""

import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Row

MODEL = shlex.quote(str(Path(__file__).parents[1] / "tests/fixtures/bundle-v2-phase"))
RECORDING = "network.sigmf-meta"
PIPE = "- --format cu8 --sample-rate 2.4M --center 867.8M"
# Seconds, packets per second, and the goal of `decode` and `monitor`. The first is a warm-up.
RECORDINGS = ((1, 20, None), (10, 2, None), (90, 2, 15), (30, 20, 6))
MAX_STATE_DURATION_S = 30  # The shorter recordings leave the smallest and the largest state.


def time_command(directory: str, arguments: str) -> float:
    """The argument `-` is the recording's samples, through a pipe."""
    command = [sys.executable, "-m", "chirpmark", *shlex.split(arguments)]
    source = ["cat", "network.sigmf-data"] if "-" in command else ["true"]
    start = time.perf_counter()
    with subprocess.Popen(source, cwd=directory, stdout=subprocess.PIPE) as pipe:
        subprocess.run(command, cwd=directory, stdin=pipe.stdout, check=True, capture_output=True)
    return time.perf_counter() - start


def measure_recording(duration_s: int, packet_rate_hz: int, goal: int | None) -> Iterator[Row]:
    traffic = f"--duration {duration_s} --interval {20 / packet_rate_hz} --sf 7,8,9"
    size = f"{duration_s} s with {packet_rate_hz} packets a second"
    commands = {
        "simulate": f"simulate {RECORDING} {traffic}",
        "decode": f"decode {RECORDING}",
        "monitor": f"monitor {RECORDING} --state state.db",
        "monitor -": f"monitor {PIPE} --state live.db",
        "extract": f"extract {RECORDING} -o bursts.h5 --label new --offsets all",
        "inspect": f"inspect {RECORDING}",
        "identify": f"identify {MODEL} {RECORDING}",
        "enroll": f"enroll {MODEL} {RECORDING} --label new --force --offsets all -o model",
    }
    if duration_s * packet_rate_hz > 400:  # An address needs 10 packets.
        commands["extract --label-by address"] = f"extract {RECORDING} -o all.h5 --label-by address"
    with tempfile.TemporaryDirectory() as directory:
        for name, arguments in commands.items():
            seconds = time_command(directory, arguments)
            row_goal = goal if name.startswith(("decode", "monitor")) else None
            yield Row(f"`chirpmark {name}`, {size}", "real time", seconds, duration_s, row_goal)
        if duration_s > MAX_STATE_DURATION_S:
            return
        # These two read the monitor's state, so start-up is their baseline.
        startup_s = time_command(directory, "--help")
        for name in "devices", "report":
            seconds = time_command(directory, f"{name} state.db")
            yield Row(f"`chirpmark {name}` of the state, {size}", "`--help`", seconds, startup_s)


def iter_rows() -> Iterator[Row]:
    list(measure_recording(*RECORDINGS[0]))
    for recording in RECORDINGS[1:]:
        yield from measure_recording(*recording)
