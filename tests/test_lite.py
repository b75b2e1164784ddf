"""The small install, in the environment that `make .venv-lite` creates."""

import json
import os
import subprocess
import tomllib

import pytest
from helpers.training import ROOT

ENVIRONMENT = ROOT / ".venv-lite"


def read_dependencies(directory):
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    return {*project["dependencies"], *project["optional-dependencies"].get("plots", ())}


def test_its_dependencies_are_among_those_of_the_full_install():
    assert read_dependencies(ROOT / "lite") < read_dependencies(ROOT)


@pytest.mark.slow
@pytest.mark.skipif(not ENVIRONMENT.exists(), reason="Run make .venv-lite first")
def test_its_commands_run_on_a_generic_cpu_without_the_training_stack(release_v1):
    variables = {"PATH": os.environ["PATH"], "NUMBA_CPU_NAME": "generic", "HOME": str(release_v1)}
    variables["NUMBA_CACHE_DIR"] = str(release_v1 / "kernels")

    def run_command(line, status=0):
        command = [ENVIRONMENT / "bin/chirpmark", *line.split()]
        result = subprocess.run(
            command, cwd=release_v1, env=variables, capture_output=True, text=True
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    def run_json(line):
        return [*map(json.loads, run_command(f"{line} --json").stdout.splitlines())]

    files = [path for path in ENVIRONMENT.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 600e6
    names = {path.name for path in ENVIRONMENT.glob("lib/*/site-packages/*")}
    assert "numba" in names and not names & {"torch", "pytorch_lightning", "mlflow", "hydra"}

    run_command("simulate one.sigmf-meta --sensors 1 --interval 0.2 --duration 1 --channels 868.1M")
    recording = "one.sigmf-meta --sf 7 --bandwidth 125k"
    packets = run_json(f"decode {recording}")
    assert len(packets) >= 3 and all(packet["crc_ok"] for packet in packets)
    assert len(run_json(f"extract {recording} -o bursts.h5")) == len(packets)
    statuses = [record["status"] for record in run_json(f"monitor {recording} --state state.db")]
    assert statuses == ["learning"] * len(packets)
    model = ROOT / "tests/fixtures/bundle-v1-phase"
    run_command(f"enroll {model} bursts.h5 --label new --force -o enrolled")
    assert {row["device"] for row in run_json(f"identify enrolled {recording}")} == {"new"}
    assert "pip install ." in run_command("train", status=2).stderr
