import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from helpers.training import ROOT, read_csv_rows, run_cli


def test_help_and_import_load_no_framework():
    script = (
        "import sys, chirpmark.cli.main as cli\n"
        "try: cli.main(['--help'])\n"
        "except SystemExit: print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "chirpmark" in loaded
    assert not {"torch", "pytorch_lightning", "mlflow", "numba", "numpy"} & set(loaded)


@pytest.mark.slow
def test_the_wheel_contains_the_configs_and_templates(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    configs = {file.relative_to(ROOT) for file in (ROOT / "conf").rglob("*.yaml")}
    assert all((tmp_path / "site/chirpmark" / file).exists() for file in configs)
    assert (tmp_path / "site/chirpmark/report/page.html").exists()
    assert (tmp_path / "site/chirpmark/monitor/history.html").exists()

    (tmp_path / "site/chirpmark/conf/selector/lbp.yaml").write_text("name: from_the_wheel")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert "from_the_wheel" in run_cli(tmp_path, "train", "--cfg", "job", env=env)[0]


def test_the_compose_file_publishes_on_loopback_only():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("dvc"), reason="DVC is not installed")
def test_dvc_reruns_only_what_changed(project):
    for name in "conf", "src", ".dvc":
        shutil.copytree(
            ROOT / name, project / name, ignore=shutil.ignore_patterns("tmp", "__pycache__")
        )
    for name in "train.py", "dvc.yaml", ".dvcignore", ".gitignore":
        shutil.copy(ROOT / name, project)
    params = yaml.safe_load((ROOT / "params.yaml").read_text())
    params["dataset"] |= {"devices": 2, "bursts_per_device": 20}
    params["grid"] |= {"preproc": ["vmd4"], "ws": [256], "selector": ["lbp"]}
    params["overrides"] = "trainer.max_epochs=1 robustness=false"
    (project / "params.yaml").write_text(yaml.safe_dump(params))
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["DVC_SITE_CACHE_DIR"] = str(project / "site")

    def run_dvc(*arguments):
        result = subprocess.run(["dvc", *arguments], cwd=project, env=env, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    assert run_dvc("repro").count("Running stage") == 3
    assert "Running stage" not in run_dvc("repro")
    assert len(read_csv_rows(project / "study/report/results.csv")) == 1
    assert "test/accuracy" in run_dvc("metrics", "show")
    run_dvc("plots", "show")
    assert "predictions.csv" in (project / "dvc_plots/index.html").read_text()
    with (project / "conf/spec/stft.yaml").open("a") as file:
        file.write("# edited\n")
    status = run_dvc("status")
    assert "sweep@vmd4-256-lbp-0" in status and "data:" not in status
