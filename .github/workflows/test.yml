name: test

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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    container:
      # The tests name Debian 12's packages and kernels, and make namespaces and XDP programs.
      image: rust:1.95-bookworm
      options: --privileged --shm-size 4g
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt rust-src
      - run: make test

  action:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: ./
      - run: sudo apt-get update && sudo apt-get install -y ibverbs-utils
      - run: anyrdma run -- ibv_devinfo -d anyrdma0
