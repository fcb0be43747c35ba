"""The README and the guide run as they are written, and the manual's links lead somewhere."""

import dataclasses
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import ortweld
from ortweld.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
LINK = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
# Only ortweld's kernels word these errors so.
README_KERNELS_RAN = """
import pytest
assert y[:, 0].tolist() == [1, 2, 2]
with pytest.raises(Exception, match="index 3 is out of range .-3, 2."):
    session.run(None, feed | {"target": [[1], [3]]})
"""
GUIDE_KERNELS_RAN = """
import sys, pytest
assert "ortweld" not in sys.modules
with pytest.raises(Exception, match="index 20 is out of range .-20, 19."):
    session.run(None, {"x": sample["x"], "edges": sample["edges"] * 0 + 20})
"""


def examples(page):
    """The language and the code of each."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(language, code, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], os.defpath])
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, (code, done.stdout, done.stderr)
    return done.stdout


@pytest.mark.slow
def test_the_readme_runs_in_an_empty_folder(tmp_path):
    _, commands, (_, script) = examples("README.md")
    output = run(*commands, tmp_path)
    assert "Passed" in output and "times as fast" in output and "warning" not in output
    run("python", script + README_KERNELS_RAN, tmp_path)


@pytest.mark.slow
def test_every_step_of_the_guide_runs_in_order(tmp_path):
    export, *steps = examples("docs/guide.md")
    if importlib.util.find_spec("torch"):
        run(*export, tmp_path)
    else:
        shutil.copytree(ROOT / "models" / "guide", tmp_path, dirs_exist_ok=True)
    for language, code in steps:
        run(language, code + GUIDE_KERNELS_RAN * (language == "python"), tmp_path)
    assert (tmp_path / "model.standard.onnx").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in LINK.findall(page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def test_the_reference_has_every_rule_option_and_public_name():
    commands = typer.main.get_command(app).commands.values()
    flags = [flag for command in commands for each in command.params for flag in each.opts]
    options = [flag for flag in flags if flag.startswith("--")]
    keywords = [field.name for field in dataclasses.fields(ortweld.Options)]
    page = (ROOT / "docs" / "reference.md").read_text()
    names = [*ortweld.RULES, *options, *keywords, *ortweld.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`( ]", page)] == []


def test_a_release_has_a_readme_that_works_on_pypi(tmp_path):
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    script = [sys.executable, ROOT / "release" / "prepare.py", "https://example.org/r", "v1"]
    subprocess.run(script, cwd=tmp_path, check=True)
    readme = (tmp_path / "README.md").read_text()
    assert not LINK.search(readme) and "clone" not in readme
    assert "](https://example.org/r/blob/v1/docs/guide.md)" in readme
    assert 'pip install "ortweld[cpu]"' in readme
    assert 'Source = "https://example.org/r"' in (tmp_path / "pyproject.toml").read_text()


def test_a_saved_run_replaces_its_own_tables_and_no_other():
    updated = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))["updated"]
    times = {"stock": 2_868_000, "default": 900, "max-autotune-no-cudagraphs": 812.4, "ortweld": 52}
    row = {"device": "cpu", "machine": "A machine", "script": "published", "case": "gcn"}
    saved = [row | {"unit": "us", "figures": times}]
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    before, after = updated(page, saved).split("| PyG's GCN | 2,868 | 0.812 | 0.0520 |\n")
    assert before.endswith(
        "cpu -->\n| Model | Stock | torch.compile | ortweld |\n|---|---|---|---|\n"
    )
    assert after == "\nA machine.\n<!-- end -->" + page.split("<!-- end -->", 1)[1]
