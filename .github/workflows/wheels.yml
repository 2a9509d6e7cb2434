name: Wheels

on: workflow_call

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, ubuntu-22.04]
        python: ["3.10", "3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip wheel --no-deps --wheel-dir dist .
      - name: Check the wheel, away from the source
        working-directory: dist
        run: |
          pip install "$(echo ./*.whl)[cpu]"
          python -m mlx_losses check
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/*.whl
