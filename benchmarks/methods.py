"""Every method on the Heltec recordings and on simulated devices, as one Markdown table.

HELTEC is lora-id-cnn's dataset/ directory, or one with its subsets wired/ and room/. The runs are
kept in RUNS, and finished ones are not repeated.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from chirpmark.report.results import RunGroup
from chirpmark.report.significance import compare_groups, format_p_value
from chirpmark.runs.run_directory import METRICS_FILE, read_run

# The first is the paper's method, which the others are tested against.
METHODS = (
    "",
    "experiment=phase preproc.cfo=true",
    "experiment=phase",
    "preproc=none",
    "preproc=emd",
    "preproc=emd preproc.nm=auto",
    "preproc=ewt",
    "preproc=ewt preproc.nm=auto",
    "preproc=svmd",
    "preproc=svmd preproc.nm=auto",
    "experiment=vmd_statistics",
    "experiment=hilbert_hog",
    "experiment=fft_cnn",
    "experiment=iq_cnn",
    "experiment=transformer",
    "experiment=shen",
)
COLUMNS = "wired", "room", "simulated", "simulated, another room"
CPU_TIME_FILE = "cpu_seconds.txt"


def find_recording(heltec: Path, name: str) -> Path:
    return next(p for p in (heltec / name, *heltec.glob(f"{name}_250_*")) if p.is_dir())


def train_once(directory: Path, overrides: list[str]) -> None:
    if not (directory / METRICS_FILE).exists():
        command = [sys.executable, "-m", "chirpmark", "train", *overrides, "robustness=false"]
        command.append(f"hydra.run.dir={directory}")
        with subprocess.Popen(command, cwd=directory.parents[1], stdout=sys.stderr) as process:
            usage = os.wait4(process.pid, 0)[2]
        if not (directory / METRICS_FILE).exists():
            raise RuntimeError(f"This run failed: {shlex.join(command)}")
        (directory / CPU_TIME_FILE).write_text(f"{usage.ru_utime + usage.ru_stime:.0f}")


def run_method(method: str, heltec: Path, runs: Path, seed_count: int) -> dict[str, RunGroup]:
    """Train on `wired` and on the simulator, and test each model in its second environment too."""
    directory = runs / (method.replace("=", "-").replace(" ", "_") or "default")
    wired = [f"dataset.path={find_recording(heltec, 'wired')}", "dataset.bursts_per_device=400"]
    room = [f"dataset.test_path={find_recording(heltec, 'room')}"]
    room.append("dataset.test_bursts_per_device=200")
    directory.mkdir(exist_ok=True)
    directories = {
        column: [
            directory / column.replace(", ", "-").replace(" ", "_") / str(seed)
            for seed in range(seed_count)
        ]
        for column in COLUMNS
    }
    for seed, paths in enumerate(zip(*directories.values(), strict=True)):
        overrides = (
            [*method.split(), "dataset=heltec", *wired],
            [f"bundle={paths[0]}/model", "dataset=heltec", *room],
            method.split(),
            [f"bundle={paths[2]}/model", "dataset.path=null", "dataset.test_path=another_room"],
        )
        for path, arguments in zip(paths, overrides, strict=True):
            train_once(path, [*arguments, f"seed={seed}"])
    shutil.rmtree(directory / ".chirpmark", ignore_errors=True)
    return {name: RunGroup(method, [*map(read_run, paths)]) for name, paths in directories.items()}


def format_column(groups: list[RunGroup]) -> list[str]:
    """Return each method's accuracy and interval, with its adjusted p-value against the first."""
    scores = [str(group.estimate_score("balanced_accuracy")) for group in groups]
    tests = [
        format_p_value(test.adjusted_p_value) for test in compare_groups(groups[1:], groups[0])
    ]
    return [scores[0], *(f"{s}, p {p}" for s, p in zip(scores[1:], tests, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heltec", type=lambda text: Path(text).resolve())
    parser.add_argument("runs", type=lambda text: Path(text).resolve())
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="Methods to run at once.")
    parser.add_argument("--methods", nargs="+", default=METHODS, metavar="OVERRIDES")
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    run = partial(
        run_method, heltec=arguments.heltec, runs=arguments.runs, seed_count=arguments.seeds
    )
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(run, arguments.methods))
    table = {"method": [f"`{method}`" if method else "the default" for method in arguments.methods]}
    table |= {column: format_column([result[column] for result in results]) for column in COLUMNS}
    wired_directories = [result["wired"].runs[0].directory for result in results]
    table["CPU seconds"] = [(path / CPU_TIME_FILE).read_text() for path in wired_directories]
    print(f"| {' | '.join(table)} |\n|{'---|' * len(table)}")
    for row in zip(*table.values(), strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
