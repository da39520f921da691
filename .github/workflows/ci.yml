name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # .ci/run installs SeaweedFS and llama.cpp with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      # One test opens a file in /tmp with `chromium`. Ubuntu's is a snap, which cannot see /tmp, so the runner's
      # Chrome takes that name.
      - name: Put micromamba and a browser on PATH
        run: |
          if chrome=$(command -v google-chrome); then
            ln -s "$chrome" "$RUNNER_TEMP/bin/chromium"
          fi
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: .ci/run
