name: smoke

on: [push, pull_request]

permissions:
  contents: read

jobs:
  scenarios:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install
        run: |
          pip install torch==2.16.0 --index-url https://download.pytorch.org/whl/cpu
          pip install .
      - name: Run every scenario
        run: devcheck run --all --out scenario-runs
      - name: Try the action
        uses: ./
        with:
          command: torchrun --standalone --nproc-per-node 2 benchmarks/programs/regression.py 16
      - name: Write the reports
        if: ${{ !cancelled() }}
        run: |
          mkdir reports
          for name in report.md report.html report.json junit.xml; do devcheck report scenario-runs -o "reports/$name"; done
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: devcheck-reports
          path: reports
