"""The user's source text. It is only shown, and decides nothing."""

from functools import lru_cache

from .findings import Site
from .records import Frame, Stack

MOST_COLUMNS = 200


class Sources:
    def __init__(self, folder: str = "") -> None:
        self.folder = folder.rstrip("/") + "/"
        self.texts: dict[str, str] = {}

    def short(self, file: str) -> str:
        return file.removeprefix(self.folder) if self.folder != "/" else file

    def line(self, frame: Frame) -> str:
        lines = _lines(self.texts.get(frame.file, ""))
        return lines[frame.line - 1] if 0 < frame.line <= len(lines) else ""

    def where(self, frame: Frame) -> str:
        return f"{self.short(frame.file)}:{frame.line}"

    def site(self, ranks: list[int], frames: Stack, label: str = "", since: int | None = None) -> Site:
        """`since` is an earlier line to show as well, such as the `if` that guards this one."""
        if not frames:
            return Site(sorted(ranks), "", 0, "", label)
        file, line, function = frames[0]
        numbers = [since, line] if since and since < line else [line]
        source = [(number, self.line(Frame(file, number, ""))[:MOST_COLUMNS].rstrip()) for number in numbers]
        callers = [f"{self.where(frame)} in {frame.function}" for frame in frames[1:]]
        return Site(
            sorted(ranks), self.short(file), line, function, label, [pair for pair in source if pair[1]], callers
        )


@lru_cache(maxsize=64)
def _lines(text: str) -> list[str]:
    return text.split("\n")
