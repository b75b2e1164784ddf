import sys
from dataclasses import replace
from importlib import import_module

import pytest
from helpers.training import ROOT, simulate_batch

from chirpmark import ChirpmarkError, load_model
from chirpmark.core.registry import build_component

SOURCE = """
from dataclasses import dataclass
import chirpmark

@chirpmark.register("spec", "gain")
@dataclass
class Gain(chirpmark.Stage):
    def transform(self, batch):
        data = batch.data.copy()
        data[:, :16] *= {gain}
        return batch.with_data(data)
"""


def test_a_plugin_is_refused_only_if_its_results_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install_plugin(module, gain):
        (tmp_path / f"{module}.py").write_text(SOURCE.format(gain=gain))
        sys.path_importer_cache.clear()
        import_module(module)

    install_plugin("gain_v1", "1")
    bundle = load_model(ROOT / "tests/fixtures/bundle-v1-phase")
    stages = bundle.stages | {"spec": build_component("spec", {"name": "gain"})}
    replace(bundle, stages=stages, probe=simulate_batch(count=1).data[:1]).save(tmp_path / "model")

    install_plugin("gain_v2", "1.0  # Only the source differs.")
    assert load_model(tmp_path / "model").devices == bundle.devices
    install_plugin("gain_v3", "-1")
    with pytest.raises(ChirpmarkError, match=r"spec=gain \(gain_v3\)"):
        load_model(tmp_path / "model")
