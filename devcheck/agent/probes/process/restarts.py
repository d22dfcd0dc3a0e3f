"""Tells torchrun's workers which attempt they belong to.

Each node's torchrun counts only its own failures as restarts. All agree on the round of their rendezvous.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

from ....protocol import environment
from ...patching import after_import, before


def install() -> None:
    after_import("torch.distributed.elastic.agent.server.local_elastic_agent", _watch_rounds)


def _watch_rounds(module: Any) -> None:
    starts = itertools.count()

    def tell_workers(_: Any, worker_group: Any) -> None:
        shared = getattr(worker_group.spec.rdzv_handler, "_state_holder", None)
        os.environ[environment.ROUND] = str(shared.state.round if shared else next(starts))

    before(module.LocalElasticAgent, "_start_workers", tell_workers)
