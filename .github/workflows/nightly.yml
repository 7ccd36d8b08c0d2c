name: Nightly

on:
  schedule:
    - cron: "43 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  all-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/python
      - run: ./scripts/test.sh --all --network

  torch-matrix:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: [oldest, pinned, newest]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: ./scripts/torch_matrix.sh ${{ matrix.torch }} -- --all

  cuda-rehearsal:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for PyTorch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ./scripts/cuda_rehearsal.sh
