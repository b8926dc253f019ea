# NOT YET RUN: no commit has been through this workflow. Once one has, name it in docs/install.md.
name: systems
on: [push, pull_request, workflow_dispatch]
permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: bash ci/build_release dist
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}

  test:
    needs: release
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist}
      - name: Install the wheel that pip takes for this system
        run: |
          pip install -c ci/constraints.txt torch --index-url https://download.pytorch.org/whl/cpu --no-deps
          pip install --no-index --no-deps --only-binary :all: --find-links dist qsdk
          pip install -c ci/constraints.txt "qsdk[serve]" pytest hypothesis
      - run: qsdk conformance --backend cpu --report cpu.json
      - run: pytest tests/systems
        env: {QSDK_TEST_MODELS: 1}
      - name: Install from the source, and answer again
        run: |
          pip install --no-deps --force-reinstall .
          pytest tests/systems
        env: {QSDK_TEST_MODELS: 1}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.system }}
          path: cpu.json
