name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # The runner has no GPU, and too little disk for torch's CUDA build.
      TORCH: torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      OLDEST_TORCH: torch==2.11.0 --index-url https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-oldest
