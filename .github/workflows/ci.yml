name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13", "3.14"]
    # These images are based on Debian, whose Chromium package the browser tests need.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
