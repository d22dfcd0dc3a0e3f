"""What a diagnosis says: plain data that every report is made from."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Severity = Literal["error", "warning", "note"]

SEVERITIES: dict[str, Severity] = {
    "missing-collective": "error",
    "collective-mismatch": "error",
    "deadlock": "error",
    "rank-crash": "error",
    "collective-timeout": "error",
    "transport-failure": "error",
    "cpu-collective": "error",
    "duplicate-device": "error",
    "device-mismatch": "error",
    "stray-context": "warning",
    "replica-divergence": "warning",
    "unsynced-metric": "warning",
    "duplicate-data": "warning",
    "stall": "note",
}


class Site(Struct):
    ranks: list[int]
    file: str
    line: int
    function: str
    label: str = ""  # what these ranks do there
    source: list[tuple[int, str]] = []  # numbered lines
    callers: list[str] = []


class Finding(Struct):
    code: str
    severity: Severity
    summary: str
    help: str
    sites: list[Site]
    notes: list[str] = []
    blamed: list[int] = []  # the ranks at fault; none where the evidence singles out none


def finding(
    code: str, summary: str, help: str, sites: list[Site], notes: Iterable[str] = (), *, blamed: Iterable[int]
) -> Finding:
    return Finding(code, SEVERITIES[code], summary, help, sites, list(notes), sorted(set(blamed)))
