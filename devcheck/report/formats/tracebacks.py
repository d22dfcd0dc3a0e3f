"""Shortens a traceback so that its frames and the exception's type outlast a long message."""

import itertools
import re
from collections.abc import Iterator

from ..text import head, tail

MOST_COLUMNS = 300
_MARGIN = re.compile(r"[ |]*")  # an exception group draws bars
_FRAME = re.compile(r'[ |]+File ".*", line \d')


def shortened(traceback: str, characters: int) -> str:
    """Messages lose their ends first, and only then do the oldest frames go."""
    if len(traceback) <= characters:
        return traceback
    parts = [
        (is_frame, "\n".join(head(line, MOST_COLUMNS) if is_frame else line for _, line in lines))
        for is_frame, lines in itertools.groupby(_marked_lines(traceback), key=lambda pair: pair[0])
    ]
    frames = sum(len(text) + 1 for is_frame, text in parts if is_frame)
    messages = sum(not is_frame for is_frame, _ in parts)
    room = max((characters - frames) // max(messages, 1) - 2, min(characters // 3, MOST_COLUMNS))
    return tail("\n".join(text if is_frame else _message(text, room) for is_frame, text in parts), characters)


def _marked_lines(traceback: str) -> Iterator[tuple[bool, str]]:
    """Each line, and whether it is a frame's: its place, or the source that is indented below it."""
    frame_margin = None
    for line in traceback.split("\n"):
        margin = len(line) - len(_MARGIN.sub("", line, count=1))
        if _FRAME.match(line):
            frame_margin = margin
        elif frame_margin is not None and margin <= frame_margin:
            frame_margin = None
        yield frame_margin is not None, line


def _message(text: str, characters: int) -> str:
    """The lines that lead to the next exception of a chain stay."""
    link = re.search(r"\n\n(?:During handling|The above exception)[^\n]{0,80}\n\nTraceback [^\n]{0,40}\Z", text)
    return head(text[: link.start()], characters) + link[0] if link else head(text, characters)
