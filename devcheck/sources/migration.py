"""Brings records of version 1 up to date, so that the folders of a job's nodes can still be merged."""

from typing import Any

from ..frameworks.registry import LOOPS

_RENAMED = {"spot": "call_site", "lane": "sequence", "ticket": "op_id", "tickets": "op_ids", "seat": "environment"}
_KINDS = {"lane": "sequence", "exempt": "replica"}
_DRIVES = {
    "early stopping": "early-stopping",
    "the choice of checkpoint": "checkpoint",
    "the learning-rate schedule": "schedule",
}


def renamed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_RENAMED.get(name, name): renamed(each) for name, each in value.items()}
    return [renamed(each) for each in value] if isinstance(value, list) else value


def record(old: dict[str, Any]) -> dict[str, Any]:
    new = {**renamed(old), "record": _KINDS.get(old["record"], old["record"])}
    if "series" in new:  # it began with the number of the model
        model, _, new["series"] = new["series"].partition(" ")
        new["model"] = int(model)
    if "drives" in new:
        new["drives"] = _DRIVES[new["drives"]]
    if new["record"] == "replica":
        new.update(is_sharded=old.get("sharded", False), is_exempt=old["record"] == "exempt")
    if isinstance(call_site := new.get("call_site"), dict):
        call_site["runs_loop"] = call_site.get("entry", "").endswith(LOOPS)
        call_site.setdefault("in_forward", any(frame[2] == "forward" for frame in call_site.get("frames", ())))
    return new
