"""Readies the checkout for PyPI, which resolves no relative link and has no clone to install from.

usage, from the checkout's root: python release/prepare.py REPOSITORY_URL TAG
"""

import re
import sys
from pathlib import Path

repository, tag = sys.argv[1:]
files = f"{repository}/blob/{tag}"

readme = Path("README.md")
text = re.sub(r"\]\((?!https:|#)", lambda match: f"]({files}/", readme.read_text())
readme.write_text(text.replace('".[', '"ortweld[').replace(" In a clone:", ""))

with Path("pyproject.toml").open("a") as project:
    project.write(f"""
[project.urls]
Source = "{repository}"
Documentation = "{files}/docs/guide.md"
Changelog = "{files}/CHANGELOG.md"
""")
