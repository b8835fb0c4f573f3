name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: scripts/test
      # The linters give the same answer everywhere, so the other systems run only the tests.
      - if: runner.os != 'Linux'
        shell: bash
        run: |
          python -m pip install --editable '.[dev]'
          python -m pytest --numprocesses auto --dist worksteal
