"""From when to when a real GPU would be at work on a collective's tensors. A group's operations complete in order."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...agent.patching import before, wrap
from ...agent.probes.collectives import waits
from ...agent.probes.collectives.operators import Operator, flat
from ...protocol.values import OpId
from ..tensors import unwaited
from . import messages

MOST_ISSUED = 4_096

_numbers = itertools.count()
_issued: dict[OpId, tuple[int, int]] = {}  # each one's queue, and its place there
_batch: list[Any] = [None, 0]


def issue(operator: Operator, args: tuple, group: Any, op_id: OpId) -> None:
    given = dict(zip(operator.names, args))
    if not given.get("async_op", True):
        unwaited.complete(id(group))
        return
    if messages.batch() is None or messages.batch() is not _batch[0]:  # NCCL gives one Work for a whole batch
        _batch[:] = messages.batch(), next(_numbers)
    if len(_issued) >= MOST_ISSUED:
        _issued.clear()
        unwaited.pending.clear()
    _issued[op_id] = id(group), _batch[1]
    if unwaited.is_users_call():
        unwaited.begin(*_roles(operator, args, given.get("root_rank") == group.rank()), operator.name, *_issued[op_id])


def _roles(operator: Operator, args: tuple, is_root: bool) -> tuple[list[Any], list[Any]]:
    """The tensors that it writes on this rank, and those that it only reads."""
    if operator.group_at != 1:
        return flat(args[0]), flat(args[1])
    only_reads = {"send": True, "broadcast": is_root, "reduce": not is_root}.get(operator.name, False)
    return ([], flat(args[0])) if only_reads else (flat(args[0]), [])


def _complete(work: Any, /, *_: Any, **__: Any) -> None:
    for op_id in waits.handles.get(work) if unwaited.pending else ():
        if op_id in _issued:
            unwaited.complete(*_issued[op_id])


def _ask(original: Callable[[Any], bool], work: Any) -> bool:
    if is_completed := original(work):
        _complete(work)
    return is_completed


def install() -> None:
    for name in ("wait", "get_future", "synchronize", "block_current_stream"):
        before(dist.Work, name, _complete)
    wrap(dist.Work, "is_completed", _ask)
