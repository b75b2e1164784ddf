"""How each command's time and memory grow with its input: python benchmarks/scale.py [PART...].

Memory is the peak anonymous resident set (RssAnon, Linux only). Needs 20 GB of disk.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from extraction import RATE_HZ, SECONDS, write_recording

from chirpmark.runs.run_directory import read_run

TRAINING = {
    "5,000 bursts of 10 devices": [],
    "50,000 bursts of 10 devices": ["dataset.bursts_per_device=5000"],
    "50,000 bursts of 100 devices": ["dataset.devices=100"],
    "160 SF12 bursts": ["dataset.radio.sf=12", "dataset.devices=4", "dataset.bursts_per_device=40"],
}
METHODS = {"`train`, one epoch": "trainer.max_epochs=1", "`experiment=phase`": "experiment=phase"}


def measure_process(directory: Path, *arguments: str) -> str:
    """Return a process's seconds and peak memory, as two table cells."""
    start, peak_kb = time.perf_counter(), 0
    command = [sys.executable, "-m", "chirpmark", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kb = max([peak_kb, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{arguments} failed: {log.read()[-1000:]}")
    return f"{time.perf_counter() - start:.1f} | {peak_kb / 1e6:.2f}"


def measure_training(directory: Path) -> Iterator[str]:
    for method, setting in METHODS.items():
        for size, arguments in TRAINING.items():
            (project := directory / "project").mkdir()
            cells = measure_process(project, "train", setting, *arguments, "hydra.run.dir=run")
            metrics = read_run(project / "run").metrics
            stages_s = metrics["time/total_s"] - metrics["time/model_s"]
            yield f"{method} | {size} | {cells} | {stages_s:.1f}"
            if setting.startswith("trainer") and "10 devices" not in size:
                cells = measure_process(project, "report", "run")
                yield f"`report` of that run | {size} | {cells} |"
            shutil.rmtree(project)


def measure_commands(directory: Path) -> Iterator[str]:
    write_recording(directory / "1.cu8")
    (directory / "30.cu8").write_bytes(30 * (directory / "1.cu8").read_bytes())
    tiny = "dataset.bursts_per_device=10", "trainer.max_epochs=1", "hydra.run.dir=run"
    # These two commands also exclude JIT compilation from the measurements.
    measure_process(directory, "train", *tiny)
    measure_process(directory, "inspect", "1.cu8", f"--sample-rate={RATE_HZ}")
    for repeats in 1, 30:
        recording = f"{repeats}.cu8", f"--sample-rate={RATE_HZ}", "--sf=7", "--bandwidth=125k"
        for name, arguments in {
            "extract": [f"-o{repeats}.h5"],
            "inspect": [],
            "identify": ["run/model"],
            "enroll": ["run/model", "--label=new", "--offsets=all", f"-omodel{repeats}"],
        }.items():
            cells = measure_process(directory, name, *arguments, *recording)
            yield f"`{name}` | {repeats * SECONDS} s at 2.4 MS/s | {cells} |"


def main() -> None:
    print("| work | input | seconds | GB | seconds of preprocessing |\n|---|---|--:|--:|--:|")
    for name, measure_part in ("commands", measure_commands), ("training", measure_training):
        if name in (sys.argv[1:] or [name]):
            with tempfile.TemporaryDirectory() as scratch:
                for row in measure_part(Path(scratch)):
                    print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
