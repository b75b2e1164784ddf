import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

from chirpmark import Batch, Radio
from chirpmark.pipeline.cache import Cache
from chirpmark.pipeline.component_digest import compute_component_digest


def make_chunk_factory(value):
    return lambda: [Batch(np.full((2, 50_000), value, np.float32), Radio(), {"n": np.arange(2)})]


def test_least_recently_used_entry_is_evicted_first(tmp_path):
    cache = Cache(tmp_path, limit_gb=1e-3)
    for key in "abacab":
        assert cache.get_bursts(key, key, make_chunk_factory(ord(key))).batch.data[1, -1] == ord(
            key
        )
    assert cache.misses == ["a", "b", "c", "b"]
    assert sum(cache.get_entry_sizes().values()) <= 1e6


def test_partially_written_entry_is_never_read(tmp_path):
    def iter_until_interrupt():
        yield from make_chunk_factory(1)()
        raise KeyboardInterrupt

    cache = Cache(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.get_bursts("a", "key", iter_until_interrupt)
    assert cache.get_bursts("a", "key", make_chunk_factory(2)).batch.data.min() == 2


def test_code_digest_covers_transitive_imports_of_a_plugin(tmp_path):
    (tmp_path / "tools/bare").mkdir(parents=True)
    sources = {
        "plugin.py": "import helper\nclass Plugin: pass\n",
        "helper.py": "def import_lazily():\n    from tools import deep\n",
        "tools/__init__.py": "",
        "tools/deep.py": "from .bare.deeper import GAIN\n",
        "tools/bare/deeper.py": "GAIN = 1\n",
        "unrelated.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)

    def edit_and_digest(name):
        with (tmp_path / name).open("a") as file:
            file.write("X = 2\n")
        script = "import plugin; from chirpmark.core import hashing\n"
        script += "print(hashing.compute_code_digest(plugin.Plugin))"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ)

    digests = [
        edit_and_digest(name) for name in ("plugin.py", "unrelated.py", "tools/bare/deeper.py")
    ]
    assert digests[0] == digests[1] != digests[2] != edit_and_digest("plugin.py")


def test_reloaded_plugin_never_reuses_its_earlier_digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reloaded_plugin.py").write_text("class Plugin: gain = 1\n")
    module = importlib.import_module("reloaded_plugin")
    first = compute_component_digest(module.Plugin)
    assert compute_component_digest(module.Plugin) == first

    (tmp_path / "reloaded_plugin.py").write_text("class Plugin: gain = 20\n")
    assert compute_component_digest(importlib.reload(module).Plugin) != first
