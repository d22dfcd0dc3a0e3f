"""The pytest plugin: a marked two-rank test beside `mp.spawn`, and what watching adds to a test without ranks."""

import statistics
import xml.etree.ElementTree as ET
from pathlib import Path

from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread

PLAIN_TESTS = 1000


def median_test_seconds(name: str, *options: str) -> float:
    output("pytest", "--junitxml=times.xml", *options, "-k", name, "test_it.py")
    return statistics.median(float(each.attrib["time"]) for each in ET.parse("times.xml").iter("testcase"))


def main() -> None:
    Path("test_it.py").write_text((PROGRAMS / "two_rank_tests.py").read_text())
    times = interleaved(
        3,
        spawned=lambda: median_test_seconds("spawned"),
        unwatched=lambda: median_test_seconds("marked"),
        watched=lambda: median_test_seconds("marked", "--devcheck"),
    )
    for name in ("unwatched", "watched"):
        beside = f"{spread(ratios(times['spawned'], times[name]))} times faster than `mp.spawn`"
        show(f"a test marked `ranks(2)`, {name}", spread(times[name], " ms", 1000), beside)
    Path("test_plain.py").write_text(
        f"import pytest, torch\n@pytest.mark.parametrize('n', range({PLAIN_TESTS}))\ndef test(n): pass"
    )
    times = interleaved(
        3,
        plain=lambda: seconds(lambda: output("pytest", "test_plain.py")),
        watched=lambda: seconds(lambda: output("pytest", "--devcheck", "test_plain.py")),
    )
    added = [(watched - plain) / PLAIN_TESTS for watched, plain in zip(times["watched"], times["plain"], strict=True)]
    show(f"added to each of {PLAIN_TESTS:,} tests that start no rank", spread(added, " ms", 1000))
