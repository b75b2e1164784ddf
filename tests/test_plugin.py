"""The examples in docs/extending.md, from training to a reloaded bundle."""

import json
import os
import re
import shlex
import tomllib

import numpy as np
import pytest
from helpers.training import (
    ROOT,
    SMALL,
    read_csv_rows,
    read_metrics,
    read_run_record,
    run_cli,
    simulate_batch,
)

from chirpmark.core.registry import instantiate_class


@pytest.mark.slow
def test_documented_stage_and_model_plugins(project):
    page = (ROOT / "docs/extending.md").read_text()
    blocks, model_blocks = (
        dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
        for section in page.split("## A model")
    )
    (project / "my_conf/preproc").mkdir(parents=True)
    (project / "my_conf/preproc/envelope.yaml").write_text(blocks["yaml"])
    # The files that `pip install` would create.
    site = project / "site"
    (info := site / "envelope-1.dist-info").mkdir(parents=True)
    (site / "envelope.py").write_text(blocks["python"])
    ((group, entry_points),) = tomllib.loads(blocks["toml"])["project"]["entry-points"].items()
    (info / "METADATA").write_text("Name: envelope\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nenvelope = {entry_points['envelope']}\n")
    env = {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    arguments = [*shlex.split(blocks["sh"])[1:], *SMALL]

    run_cli(project, *arguments, "hydra.run.dir=run", env=env)
    assert read_metrics(project / "run")["test/accuracy"] > 0.8

    run_cli(project, "report", "run")
    assert float(read_csv_rows(project / "report/results.csv")[0]["time/envelope_s"]) > 0

    np.save(project / "test.npy", simulate_batch().data[np.arange(120) % 40 >= 32])
    output, _ = run_cli(project, "identify", "run/model", "test.npy", "--json", env=env)
    distances = [str(json.loads(line)["distance"]) for line in output.splitlines()]
    assert distances == [row["distance"] for row in read_csv_rows(project / "run/predictions.csv")]
    assert "plugin" in run_cli(project, "identify", "run/model", "test.npy", status=2)[1]

    # Adding the model edits the stage's module, which invalidates that stage's cache entries.
    (site / "envelope.py").write_text(blocks["python"] + model_blocks["python"])
    (project / "my_conf/model").mkdir()
    (project / "my_conf/model/mlp.yaml").write_text(model_blocks["yaml"])
    arguments = [*shlex.split(model_blocks["sh"])[1:], *SMALL, "robustness=false"]
    run_cli(project, *arguments, "hydra.run.dir=edited", env=env)
    assert read_metrics(project / "edited")["test/accuracy"] > 0.8
    computed = read_run_record(project / "edited")["computed"]
    assert computed[:2] == ["fit_envelope", "envelope"]  # The align stage was a cache hit.


def test_plugin_annotations_are_not_evaluated():
    class Stage:
        def __init__(self, gain: Decibels = 3):  # noqa: F821
            self.gain = gain

    assert instantiate_class("stage", Stage, {"gain": 6}).gain == 6
