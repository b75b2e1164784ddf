"""The kernel cache, tested in subprocesses on a temporary package."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Root ignores file permissions unless it drops its capabilities.
DROP_CAPABILITIES = (
    ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
)
SCRIPT = "from toy.outer import outer; print(outer(1), sum(outer.stats.cache_misses.values()))"
IMPORT = "from chirpmark.dsp.jit import kernel\n"


@pytest.fixture
def run_kernel(tmp_path):
    """Call `outer`, which calls a kernel in a second file that uses a constant from a third."""
    package, home = tmp_path / "toy", tmp_path / "home"
    package.mkdir()
    home.mkdir()
    (package / "constants.py").write_text("STEP = 1\n")
    (package / "inner.py").write_text(
        f"{IMPORT}from toy import constants\n@kernel\ndef inner(x): return x + constants.STEP\n"
    )
    (package / "outer.py").write_text(
        f"{IMPORT}from toy.inner import inner\n@kernel\ndef outer(x): return 10 * inner(x)\n"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}

    def run_kernel(*prefix):
        """Return the result and the number of compilations of `outer`."""
        command = [*prefix, sys.executable, "-B", "-c", SCRIPT]
        env = environment | {"HOME": str(home)}
        return tuple(map(int, subprocess.check_output(command, cwd=tmp_path, env=env).split()))

    yield run_kernel
    for directory in package, home, *package.glob("__pycache__"):
        directory.chmod(0o755)


def test_transitive_source_change_or_corrupt_entry_recompiles(run_kernel, tmp_path):
    assert run_kernel() == (20, 1)
    (tmp_path / "toy/constants.py").write_text("STEP = 2\n")
    assert run_kernel() == (30, 1)
    for entry in (tmp_path / "toy/__pycache__").glob("*.nb?"):
        entry.write_bytes(entry.read_bytes()[:40])
    assert run_kernel() == (30, 1)
    assert run_kernel() == (30, 0)


requires_permissions = pytest.mark.skipif(
    bool(DROP_CAPABILITIES) and not shutil.which("setpriv"),
    reason="dropping root capabilities requires setpriv",
)


@requires_permissions
def test_read_only_install_caches_in_home_directory(run_kernel, tmp_path):
    (tmp_path / "toy").chmod(0o555)
    assert run_kernel(*DROP_CAPABILITIES) == (20, 1)
    assert run_kernel(*DROP_CAPABILITIES) == (20, 0)
    assert list((tmp_path / "home").rglob("*.nbc"))
    assert not (tmp_path / "toy/__pycache__").exists()


@requires_permissions
def test_without_writable_directory_installed_cache_is_read(run_kernel, tmp_path):
    assert run_kernel() == (20, 1)
    for directory in "toy", "toy/__pycache__", "home":
        (tmp_path / directory).chmod(0o555)
    assert run_kernel(*DROP_CAPABILITIES) == (20, 0)
    (tmp_path / "toy/constants.py").write_text("STEP = 2\n")
    assert run_kernel(*DROP_CAPABILITIES) == (30, 1)
