"""The README's examples run as they are written, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

# Each example leaves a session of the GCN. Only ortweld's kernels word this error so.
KERNELS_RAN = """
import numpy, pytest
with pytest.raises(Exception, match="index 3 is out of range .-3, 2."):
    session.run(None, {"x": numpy.ones((3, 64), "f"), "edge_index": numpy.array([[0], [3]])})
"""


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[0].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_examples_run_in_order(tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    lines = (shlex.split(line, comments=True) for line in "".join(examples("sh")).splitlines())
    commands = [["-m", *words] for words in lines if words[:1] == ["ortweld"]]
    scripts = [["-c", script + KERNELS_RAN] for script in examples("python")]
    assert commands and scripts
    for arguments in commands + scripts:
        run = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert run.returncode == 0, (arguments, run.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
