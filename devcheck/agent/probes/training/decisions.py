"""The values that drive early stopping, checkpoint choice and learning-rate schedules."""

from __future__ import annotations

import collections
import dataclasses

from ....frameworks.definition import Decision
from ....protocol.training import DecisionRecord
from ... import hooks, stacks
from ...call_sites import describing
from . import digests, replicas

_counts: collections.Counter[tuple[int, str]] = collections.Counter()


def install() -> None:
    hooks.listen(Decision, _record)


def _record(decision: Decision) -> None:
    with digests.unseen():
        # A model of each rank's own may have its own schedule.
        replica = replicas.latest() if decision.optimizer is None else replicas.trained_by(decision.optimizer)
    if replica is None or decision.value is None:
        return
    key = decision.key or next((each.monitored for each in describing.carried_here() if each.monitored), "")
    series = f"{decision.drives} {key}"
    count = _counts[id(replica), series]
    _counts[id(replica), series] += 1
    with digests.unseen():
        number = digests.of_number(decision.value) if replicas.is_sampled(count) else None
    if number:
        record = DecisionRecord(
            replica.group.id, replica.number, series, count, stacks.user_stack(), decision.drives, key
        )
        record.logged_at = describing.logged_at(key)
        replicas.write_later(lambda: dataclasses.replace(record, value=repr(number())))
