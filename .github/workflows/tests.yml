name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        torch: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox
      - run: tox run -e "py${PYTHON/./}-torch${{ matrix.torch }}"
        env:
          PYTHON: ${{ matrix.python }}

  checks:
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest]
        environment:
          - lint
          - bits128-threads1
          - bits128-threads4
          - bits256-threads1
          - bits256-threads4
          - bits512-threads1
          - bits512-threads4
        include:
          - runner: ubuntu-24.04-arm
            environment: bits128-threads4
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox run -e ${{ matrix.environment }}
