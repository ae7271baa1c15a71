name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    name: ${{ matrix.environment }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04]
        environment:
          - lint
          - py310-torcholdest
          - py310-torchnewest
          - py311-torcholdest
          - py311-torchnewest
          - py312-torcholdest
          - py312-torchnewest
          - py313-torcholdest
          - py313-torchnewest
          - bits128-threads1
          - bits128-threads4
          - bits256-threads1
          - bits256-threads4
          - bits512-threads1
          - bits512-threads4
        include:
          - runner: ubuntu-24.04-arm
            environment: py312-torchnewest
          - runner: ubuntu-24.04-arm
            environment: bits128-threads4
    env:
      # torch comes with several gigabytes of CUDA libraries, and the disk has no room for a second copy.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # tox finds each of them. The last one runs it, and the environments that name no Python.
          python-version: |
            3.10
            3.12
            3.13
            3.11
      - run: pip install tox
      - run: tox run --skip-missing-interpreters false -e ${{ matrix.environment }}
