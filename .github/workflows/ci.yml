name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the stand-in base
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      # Only root can make that base.
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run

  patch:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        vllm: ["0.24.0", "0.32.0", "0.36.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - run: python -m pip install --no-deps vllm==${{ matrix.vllm }}
      - run: vllm-prefill patch --require-tested
      - run: vllm-prefill patch --check

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        cpu: [0, 1]
    env:
      CPU: ${{ matrix.cpu }}
      IMAGE: vllm-prefill:ci
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the base image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - run: make image check
