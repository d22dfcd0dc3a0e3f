"""Memory and disk over a long job that ends in a fault."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from measuring import PROGRAMS, show, torchrun


def measure(count: int) -> str:
    with tempfile.TemporaryDirectory() as out:
        watch = ["devcheck", "watch", "--out", out, "--json", "result.json", "--"]
        with subprocess.Popen(
            [*watch, *torchrun(2), PROGRAMS / "hang.py", str(count)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as job:
            watchdog, peak = psutil.Process(job.pid), 0
            while job.poll() is None:
                peak = max(peak, watchdog.memory_info().rss)
                time.sleep(0.2)
        disk = sum(path.stat().st_size for path in Path(out).rglob("*"))
    code = json.loads(Path("result.json").read_text())["findings"][0]["code"]
    return f"watchdog {peak / 1e6:.0f} MB, disk {disk / 1e6:.1f} MB; then `{code}`"


def main() -> None:
    for count in (100_000, 1_000_000):
        show(f"{count:,} collectives on 2 ranks", measure(count))
