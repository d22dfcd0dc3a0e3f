"""The user's source text. It is only shown, and decides nothing."""

from functools import lru_cache

from msgspec import Struct

from ..protocol.values import Frame, Stack

MOST_COLUMNS = 200


class Site(Struct):
    """A place in the user's code, as a finding shows it."""

    ranks: list[int]
    file: str
    line: int
    function: str
    label: str = ""  # what these ranks do there
    source: list[tuple[int, str]] = []  # numbered lines
    callers: list[str] = []


class Scripts:
    def __init__(self, folder: str = "") -> None:
        """`folder` is where the command ran."""
        self.folder = folder.rstrip("/") + "/"
        self.files: set[str] = set()  # that the records name
        self.texts: dict[str, str] = {}  # a source reads these
        self.names: dict[str, str] = {}  # of those that are a notebook's cells

    def mention(self, frames: Stack) -> None:
        self.files.update(frame.file for frame in frames)

    def short(self, file: str) -> str:
        return self.names.get(file) or (file.removeprefix(self.folder) if self.folder != "/" else file)

    def where(self, frame: Frame) -> str:
        return f"{self.short(frame.file)}:{frame.line}"

    def site(self, ranks: list[int], frames: Stack, label: str = "", since: int | None = None) -> Site:
        """`since` is an earlier line to show as well, such as the `if` that guards this one."""
        if not frames:
            return Site(sorted(ranks), "", 0, "", label)
        file, line, function = frames[0]
        lines, numbers = _lines(self.texts.get(file, "")), [since, line] if since and since < line else [line]
        source = [(number, lines[number - 1][:MOST_COLUMNS].rstrip()) for number in numbers if 0 < number <= len(lines)]
        callers = [f"{self.where(frame)} in {frame.function}" for frame in frames[1:]]
        return Site(
            sorted(ranks), self.short(file), line, function, label, [each for each in source if each[1]], callers
        )


@lru_cache(maxsize=64)
def _lines(text: str) -> list[str]:
    return text.split("\n")
