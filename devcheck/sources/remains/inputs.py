"""Finds out what each of the user's files is, and reads them all into one `Remains`."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...errors import DevcheckError
from ...model.remains import Remains
from .dumps import Dump, add_dumps, read_dump
from .lines import BLOCK_BYTES, notable_lines
from .logs import Log
from .meetings import meetings
from .records import record_waits

MOST_DUMP_BYTES = 256 << 20
MOST_EXPANSION = 200  # of a gzip file, beyond `MOST_DUMP_BYTES`
MOST_NOTICES = 5

_RANK_OF_DUMP = re.compile(r"(\d{1,7})(?:\.json|\.pkl|\.pickle)?(?:\.gz)?$")
_RANK_OF_LOG = re.compile(r"(?<!local[_-])(?<!node[_-])rank[_-]?(\d{1,7})")
_OF_A_JOB = re.compile(rb"(?i)rank|torch|nccl|gloo|cuda|gpu|loss|epoch|step|iter|train|traceback|slurm")


class _Unreadable(Exception):
    pass


def read_remains(paths: list[Path]) -> Remains:
    remains, skipped, count = Remains(), [], 0
    dumps: list[Dump] = []
    for path in _files(paths):
        try:
            found = _read(path)
        except (_Unreadable, OSError, zlib.error) as error:
            skipped.append(f"{path}: {getattr(error, 'strerror', None) or error}")
            continue
        count += 1
        if isinstance(found, Dump):
            dumps.append(found)
        else:
            _merge(remains, found)
    if not count:
        raise DevcheckError(f"cannot read {skipped[0]}" if skipped else f"there is no file in {paths[0]}")
    if dumps:
        add_dumps(remains, dumps)
    remains.meetings = meetings(remains)
    record_waits(remains)
    more = [f"skipped {len(skipped) - MOST_NOTICES} more files"] * (len(skipped) > MOST_NOTICES)
    remains.notices += [f"skipped {each}" for each in skipped[:MOST_NOTICES]] + more
    return remains


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in dict.fromkeys(paths):
        if str(path) != "-" and not path.exists():
            raise DevcheckError(f"{path} does not exist")
        if not path.is_dir():
            yield path
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(each for each in inner if not each.startswith("."))
            yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def _read(path: Path) -> Remains | Dump:
    with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb", 1 << 20) as opened:
        file: Any = opened
        most = sys.maxsize
        if file.peek(2).startswith(b"\x1f\x8b"):
            most = max(MOST_DUMP_BYTES, MOST_EXPANSION * os.fstat(file.fileno()).st_size)
            file = io.BufferedReader(gzip.GzipFile(fileobj=file), BLOCK_BYTES)
        head = _until_cut(file.peek, BLOCK_BYTES)[:BLOCK_BYTES]
        if head.startswith(b"\x80") or (head.startswith(b"{") and re.search(rb'"(pg_config|collective_seq_id)"', head)):
            return _dump(path, _until_cut(file.read, MOST_DUMP_BYTES + 1))
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
            text = io.TextIOWrapper(file, "utf-16", "replace")
            return _log(path, lambda size: (text.read(size) + text.readline(size)).encode(), most)
        if (
            not head
            or head.count(b"\0") > len(head) // 10
            or head.decode(errors="replace").count("\ufffd") > len(head) // 10
        ):
            raise _Unreadable("it is neither a log nor a dump" if head else "it is empty")
        return _log(path, lambda size: _until_cut(file.read, size) + _until_cut(file.readline, size), most)


def _until_cut(read: Callable[[int], bytes], size: int) -> bytes:
    """A job that is killed leaves a gzip file without its end."""
    with contextlib.suppress(EOFError):
        return read(size)
    return b""


def _dump(path: Path, content: bytes) -> Dump:
    if not (rank := _RANK_OF_DUMP.search(path.name)):
        raise _Unreadable("a dump's name must end in its rank")
    if len(content) > MOST_DUMP_BYTES:
        raise _Unreadable(f"a dump may have {MOST_DUMP_BYTES >> 20} MiB at most")
    try:
        return read_dump(str(path), int(rank[1]), content)
    except Exception as error:  # unpickling damaged data may raise anything
        raise _Unreadable(f"it is damaged, or no Flight Recorder dump ({str(error)[:100] or 'too large'})") from None


def _log(path: Path, read: Callable[[int], bytes], most_bytes: int) -> Remains:
    size, is_of_a_job = 0, False

    def bounded(count: int) -> bytes:
        nonlocal size, is_of_a_job
        size += len(block := read(count))
        is_of_a_job = is_of_a_job or size > 64 * BLOCK_BYTES or bool(_OF_A_JOB.search(block))
        if size > most_bytes:
            raise _Unreadable(f"it expands more than {MOST_EXPANSION} times; unpack it if it is a log")
        return block

    rank = _RANK_OF_LOG.search(path.name)
    remains = Log("stdin" if str(path) == "-" else str(path), int(rank[1]) if rank else None).read(
        notable_lines(bounded)
    )
    if not is_of_a_job:
        raise _Unreadable("it is neither a job's log nor a dump")
    return remains


def _merge(remains: Remains, more: Remains) -> None:
    for name, value in vars(more).items():
        own = getattr(remains, name)
        if isinstance(value, dict | set):
            own.update(value)
        elif isinstance(value, list) or name == "launched":
            own += value
            setattr(remains, name, own)
        elif own is None:
            setattr(remains, name, value)
