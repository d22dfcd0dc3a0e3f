"""What a diagnosis says: plain data that every report is made from."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from ..model.scripts import Site

Severity = Literal["error", "warning", "note"]
Quantity = Literal["gradient", "learning-rate", "update", "buffer", "metric"]


class Finding(Struct):
    code: str
    severity: Severity
    summary: str
    help: str
    sites: list[Site]
    notes: list[str] = []
    blamed: list[int] = []  # the ranks at fault; none where the evidence singles out none
    way_out: str = ""  # what keeps devcheck from stopping a job that stands still
    quantity: Quantity | None = None  # that a comparison found to differ first


class Code(NamedTuple):
    """A kind of finding. Its explanation is `NAME.md`, in the folder of the check that declares it."""

    name: str
    severity: Severity

    def __call__(
        self, summary: str, help: str, sites: list[Site], notes: Iterable[str] = (), *, blamed: Iterable[int]
    ) -> Finding:
        return Finding(self.name, self.severity, summary, help, sites, list(notes), sorted(set(blamed)))
