"""A journal is JSON lines. A line that is only a number issues the `CallRecord` of that number once more."""

from __future__ import annotations

import json
from typing import Any, ClassVar

# Raise it, and extend sources/migration.py, when a field is renamed or changes its meaning.
VERSION = 2

KINDS: dict[str, type[Record]] = {}
_NO_DEFAULT = object()


class Record:
    """Each kind is a dataclass. The agent makes it and devcheck reads it, so the type checker holds both to it."""

    kind: ClassVar[str]
    is_lasting: ClassVar[bool] = False  # a reader that has missed a segment still needs the latest ones

    def __init_subclass__(cls, kind: str = "", is_lasting: bool = False) -> None:
        cls.kind, cls.is_lasting = kind, is_lasting
        if kind and KINDS.setdefault(kind, cls) is not cls:
            raise ValueError(f"two records are of the kind {kind}")


def _fields(value: Any) -> dict[str, Any]:
    """Those that are not at their defaults. A record's kind comes first."""
    defaults = type(value)
    fields = {name: each for name, each in vars(value).items() if each != getattr(defaults, name, _NO_DEFAULT)}
    return {"record": value.kind, **fields} if isinstance(value, Record) else fields


_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_fields)


def encode(value: object) -> bytes:
    return _encoder.encode(value).encode("utf-8", "replace")


def line(record: Record) -> bytes:
    return encode(record) + b"\n"
