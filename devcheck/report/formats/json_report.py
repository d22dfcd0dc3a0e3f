"""The JSON that outside scripts rely on."""

from typing import Any

import msgspec

from ..run import Run

SCHEMA = 1


def render(run: Run) -> str:
    document: dict[str, Any] = {"schema": SCHEMA, **msgspec.to_builtins(run)}
    del document["format"]
    if outcome := document.pop("outcome"):
        del document["scenarios"]
        document.update(outcome, versions={**run.versions, **outcome["versions"]})
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def schema() -> dict[str, Any]:
    """The JSON Schema that docs/report.schema.json publishes."""
    _, parts = msgspec.json.schema_components([Run])
    run, outcome = parts.pop("Run"), parts["Outcome"]
    shared = {name: value for name, value in run["properties"].items() if name not in ("format", "outcome")}
    outcome["required"] = ["findings"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A devcheck report",
        "type": "object",
        "properties": {"schema": {"const": SCHEMA}, **outcome["properties"], **shared},
        "required": ["schema"],
        "anyOf": [{"required": ["findings"]}, {"required": ["scenarios"]}],
        "$defs": parts,
    }
