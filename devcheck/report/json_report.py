"""The JSON that outside scripts rely on."""

from typing import Any

import msgspec

from .run import Run

SCHEMA = 1


def render(run: Run) -> str:
    document: dict[str, Any] = {"schema": SCHEMA, **msgspec.to_builtins(run)}
    del document["format"]
    if outcome := document.pop("outcome"):
        del document["scenarios"]
        document.update(outcome, versions={**run.versions, **outcome["versions"]})
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"
