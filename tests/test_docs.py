import re
import runpy
import shlex

import pytest
from helpers.simulated_recordings import DEVICES, simulate_recording
from helpers.training import ROOT, run_cli

import chirpmark

_PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", _PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_reference_lists_every_command_and_public_name():
    expected = runpy.run_path(ROOT / "docs/generate_reference.py")["render_reference"]()
    assert all(f"| `{name}" in expected for name in chirpmark.__all__)
    assert (ROOT / "docs/reference.md").read_text() == expected, "Run make reference."


@pytest.mark.slow
def test_the_tutorial_on_simulated_recordings(project, monkeypatch, capsys):
    files = {"devices/door/day1": 0, "devices/gate/day1": 1, "later": 1, "shed": 2}
    for seed, (name, device) in enumerate(files.items()):
        (file := project / f"{name}.cu8").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(simulate_recording(DEVICES[device], 30 if "/" in name else 5, seed))
    page = (ROOT / "docs/tutorial.md").read_text()
    outputs = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        _, *arguments = shlex.split(line)
        outputs[arguments[0]] = run_cli(project, *arguments)[0]
    assert outputs["identify"].count("gate") == 5

    monkeypatch.chdir(project)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    assert capsys.readouterr().out.count("gate") == 5
    assert (project / "second/bundle.json").read_text() == (
        project / "third/bundle.json"
    ).read_text()
