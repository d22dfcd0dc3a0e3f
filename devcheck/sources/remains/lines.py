"""The lines of a log that may matter, as they were printed. Most of a long log is skipped at the speed of a search."""

import collections
import re
from collections.abc import Callable, Iterator

BLOCK_BYTES = 32 << 10  # also the most that is kept of one line
HEAD_BLOCKS = 8  # a job says its size early
NARROWEST_TERMINAL = 60

# The longer these are, the faster they are searched for.
_MARKS = (
    b"Traceback (most recent call",
    b"ProcessGroupNCCL",
    b"failed (exitcode",
    b"slurmstepd: error: ",
)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[│\ufeff]")
_BEGINS_A_LINE = re.compile(r"\[rank\d|[WEI]\d{4} |Traceback|\s+File ")


def notable_lines(read: Callable[[int], bytes]) -> Iterator[tuple[int, str]]:
    """Numbered from 1: the start, the end, and what lies around a mark."""
    number, wanted, skipped = 1, HEAD_BLOCKS, None
    while block := read(BLOCK_BYTES):
        if any(map(block.__contains__, _MARKS)):
            yield from _lines(*skipped) if skipped else ()
            wanted = 2
        if wanted:
            yield from _lines(number, block)
        wanted, skipped = max(0, wanted - 1), None if wanted else (number, block)
        number += len(block) - len(block.replace(b"\n", b""))  # five times as fast as `count`
    yield from _lines(*skipped) if skipped else ()


def _lines(first: int, block: bytes) -> Iterator[tuple[int, str]]:
    text = _ESCAPES.sub("", block.decode(errors="replace").replace("\r\n", "\n"))
    for number, line in _unwrapped(first, text.removesuffix("\n").split("\n")):
        for part in line.split("\r"):  # a progress bar's
            yield number, part.rstrip()


def _unwrapped(first: int, lines: list[str]) -> Iterator[tuple[int, str]]:
    """Text that is copied from a terminal is broken at that terminal's width, even within a word."""
    width = max(map(len, lines))
    full = collections.Counter(line[-8:] for line in lines if len(line) == width)
    is_wrapped = width >= NARROWEST_TERMINAL and len(full) > 2 and full.total() * 5 > len(lines)
    begun: list[str] = []
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], None], strict=True), first):
        begun.append(line)
        goes_on = is_wrapped and len(line) == width and not line.endswith("  ")
        if not goes_on or following is None or _BEGINS_A_LINE.match(following):
            yield number - len(begun) + 1, "".join(begun)
            begun = []
