# The make targets that .ci/run calls, each on a machine of its own.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # New releases of the dependencies can break us without a commit.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.target }} (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        target: [lint, test-oldest, test-newest, test-slow, check-wheel, check-tpu, check-cuda]
        include:
          - { os: macos-latest, target: test }
          - { os: macos-latest, target: check-wheel }
    env:
      GPTJAX_DATA: ${{ github.workspace }}/../data
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: | # The last is the default.
            3.12
            3.11
      - name: Get micromamba, with which make installs llama.cpp.
        if: matrix.target == 'test-slow'
        uses: mamba-org/setup-micromamba@v2
      - name: Fetch PyTorch without CUDA, and the public texts. Tests that need other data skip.
        if: matrix.target == 'test-slow'
        run: |
          fetch() { curl -fsSL --retry 3 --create-dirs -o "$GPTJAX_DATA/$1" "https://raw.githubusercontent.com/$2"; }
          fetch tiny_shakespeare.txt karpathy/char-rnn/master/data/tinyshakespeare/input.txt
          for split in test valid; do
            fetch "wikitext2_$split.txt" "pytorch/examples/main/word_language_model/data/wikitext-2/$split.txt"
          done
          make .venv/has-base
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu "$(grep -o 'torch==.*' setup.cfg)"
      - run: make ${{ matrix.target }}
