# A tag such as v0.1.0 publishes that version. Started by hand, this only builds and checks.
# A job that fails can be run again: PyPI keeps the files that it already has.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
      - run: python release/prepare.py "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME"
      - run: make wheel
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/ortweld-*
      - name: The tag is the package's version
        if: github.event_name == 'push'
        run: test -f "dist/ortweld-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          overwrite: true

  check:
    needs: build
    strategy:
      matrix:
        machine: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: pip install --no-index --no-deps --only-binary=ortweld --find-links dist ortweld
      - run: pip install "ortweld[cpu]" hypothesis pytest
      - run: pytest tests/check_install.py tests/test_manual.py
      - if: runner.arch == 'X64'
        run: pip install --dry-run "ortweld[gpu]" && pip install --dry-run "ortweld[gpu-cuda12]"

  # CI runs the first three only when their inputs change.
  platforms:
    strategy:
      matrix:
        check: [packages, aarch64, web, serve]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
      - run: make ${{ matrix.check }}

  publish:
    if: github.event_name == 'push'
    needs: [check, platforms]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: write
      id-token: write # for PyPI's trusted publishing
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: mkdir archives && mv dist/libortweld-* archives
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          skip-existing: true
      - name: Publish on GitHub
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload "$GITHUB_REF_NAME" dist/*.whl dist/*.tar.gz archives/* --clobber
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
