"""What pytest's process and its supervisor say to each other, as lines of JSON."""

from msgspec import Struct


class Question(Struct):
    has_failed: bool
    is_last: bool  # of this test


class Found(Struct):
    code: str
    severity: str
    text: str


class Verdict(Struct):
    findings: list[Found] = []
    has_stopped: bool = False  # devcheck has ended ranks, so any error of the test is fallout
    limit: str = ""  # of the virtual GPUs
    gaps: list[str] = []
