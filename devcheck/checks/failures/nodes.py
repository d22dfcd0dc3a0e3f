"""Nodes that have stopped reporting. Silence alone proves nothing: their ranks may run on without their devcheck."""

from collections.abc import Iterator

from ...model.job import SilentNode
from ...model.scripts import Site
from ...model.views import JobView
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, job_check
from ..stalls.stalls import STALL
from .crashes import RANK_CRASH

_HELP = "see whether that node is up, and whether it can still write to the shared folder"


@job_check(Stage.FAILURE, supersedes=["timeouts", "broken_connections", "unexplained_deaths"])
def vanished_nodes(view: JobView) -> Iterator[Finding]:
    return _findings(RANK_CRASH, "has vanished", view.job.outside.silent_nodes if view.status else [])


@job_check(Stage.NOTE)
def silent_nodes(view: JobView) -> Iterator[Finding]:
    return _findings(STALL, "has stopped reporting", [] if view.status else view.job.outside.silent_nodes)


def _findings(code: Code, fate: str, nodes: list[SilentNode]) -> Iterator[Finding]:
    for host, ranks in nodes:
        site = Site(ranks, "", 0, "", f"hostname: {host}")
        yield code(f"the node of {wording.ranks(ranks)} {fate}", _HELP, [site], blamed=ranks)
