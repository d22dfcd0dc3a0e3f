"""`python benchmarks [NAME…]` prints the figures of docs/benchmarks.md: medians, with the range in brackets."""

import compileall
import gc
import importlib
import os
import sys
import tempfile

import devcheck
from devcheck.cli import GC_THRESHOLD

NAMES = "verdict nodes cost nccl virtual compare plugin triage scenarios reference width phases length".split()
sys.path[0] = os.path.abspath(sys.path[0])
compileall.compile_dir(devcheck.__path__[0], quiet=1)  # as pip does, except for an editable install
gc.set_threshold(GC_THRESHOLD)  # as the command line does

print("| figure | devcheck | beside |\n|---|---|---|")
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"no benchmark is named {name}: there are {', '.join(NAMES)}")
    benchmark = importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        benchmark.main()
        os.chdir("/")
