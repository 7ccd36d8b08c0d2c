name: Integration

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: integration

jobs:
  table:
    runs-on: ubuntu-latest
    timeout-minutes: 55
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/python
      - run: python tests/integration_tests.py "$RUNNER_TEMP/integration" --ngpu 32
