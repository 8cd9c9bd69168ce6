name: Lint and test

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # `make` builds .conda/ with it. The runner's own conda would also use Anaconda's default channels.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make lint test
