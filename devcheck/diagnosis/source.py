"""What the user's source text says about a line: its neighbours, and the statements around it."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from .findings import Site
from .records import Frame, Stack

MOST_COLUMNS = 200
_RANK_TEST = re.compile(
    r"rank|is_global_zero|main_process|process_zero|process_index|is_main|is_master|is_leader", re.I
)
# What a failed collective raises, and the classes above it.
_CATCHES = re.compile(r"Exception|RuntimeError|Dist\w*Error|TimeoutError")


class Block(NamedTuple):
    """A branch of a compound statement."""

    file: str
    line: int  # of the statement
    end: int
    kind: str  # if, loop or try
    arm: str = ""
    tests_rank: bool = False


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

    def blocks(self, frames: Stack) -> list[Block]:
        """The branches that hold these frames, innermost first."""
        return [block for frame in frames for block in _blocks(self.texts.get(frame.file, ""), frame.file, frame.line)]

    def catches(self, frames: Stack) -> bool:
        """Whether the program can survive an error here. Without the source, it might."""
        unread = any(not self.texts.get(frame.file) for frame in frames)
        return unread or any(block.kind == "try" for block in self.blocks(frames))


@lru_cache(maxsize=64)
def _lines(text: str) -> list[str]:
    return text.split("\n")


@lru_cache(maxsize=64)
def _tree(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # written for a newer Python than devcheck's
        return None


@lru_cache(maxsize=4096)
def _blocks(text: str, file: str, line: int) -> list[Block]:
    tree = _tree(text)
    return list(_descend(tree, file, line, []))[::-1] if tree else []


def _descend(node: ast.AST, file: str, line: int, around: list[Block]) -> Iterator[Block]:
    for arm in ("body", "orelse", "handlers", "finalbody", "cases"):
        statements = getattr(node, arm, [])
        for at, child in enumerate(statements):
            first, last = (child.body[0], child.body[-1]) if isinstance(child, ast.match_case) else (child, child)
            if first.lineno <= line <= (last.end_lineno or 0):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    around = [
                        _block(each, file, "if", "body", each) for each in node.decorator_list if _is_rank_only(each)
                    ]
                around = [*around, *_enclosing(node, arm, file), *_early_exits(statements[:at], file, statements[-1])]
                yield from _descend(child, file, line, around)
                return
    yield from around


def _block(node: ast.stmt | ast.expr, file: str, kind: str, arm: str = "", test: ast.AST | None = None) -> Block:
    tests_rank = test is not None and bool(_RANK_TEST.search(ast.unparse(test)))
    return Block(file, node.lineno, node.end_lineno or node.lineno, kind, arm, tests_rank)


def _is_rank_only(decorator: ast.expr) -> bool:
    return bool(_RANK_TEST.search(ast.unparse(decorator)))


def _enclosing(node: ast.AST, arm: str, file: str) -> list[Block]:
    if isinstance(node, ast.If):
        return [_block(node, file, "if", arm, node.test)]
    if isinstance(node, ast.For | ast.While) and arm == "body":
        return [_block(node, file, "loop")]
    if isinstance(node, ast.Try) and arm == "body" and any(map(_survives, node.handlers)):
        return [_block(node, file, "try")]
    if isinstance(node, ast.With) and any(re.search(r"suppress|[rR]aises", ast.unparse(item)) for item in node.items):
        return [_block(node, file, "try")]
    return []


def _survives(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(_CATCHES.search(ast.unparse(handler.type)))


def _early_exits(earlier: list[ast.stmt], file: str, last: ast.AST) -> list[Block]:
    """`if …: return` or `continue` makes the rest of its block conditional too."""
    return [
        _block(statement, file, "if", "after", statement.test)._replace(end=getattr(last, "end_lineno", 0))
        for statement in earlier
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue | ast.Break)
    ]
