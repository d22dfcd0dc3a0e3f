"""What a stack alone says about a rank that has no agent."""

import re
from typing import NamedTuple

from ..frameworks.ownership import USER, owner_of
from ..frameworks.registry import is_plumbing
from ..protocol.values import CallSite, Signature, Stack
from .matching import Call

_COLLECTIVE = re.compile(
    r"(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|gather|scatter|reduce|barrier|monitored_barrier"
    r"|send|recv|init_process_group|new_group)(_\w+)?"
)


class StackSample(NamedTuple):
    """A rank's main thread, as it was read from the outside several times."""

    frames: Stack  # all of them, innermost first
    still: bool
    peer: int | None = None  # of its send or receive
    names_group: bool = False  # its collective was given one

    @property
    def users(self) -> Stack:
        return tuple(frame for frame in self.frames if owner_of(frame.file) == USER)

    @property
    def text(self) -> str:
        return "\n".join(f'File "{file}", line {line}, in {function}' for file, line, function in reversed(self.frames))

    @property
    def call(self) -> Call | None:
        """The collective that the rank is in."""
        below = self.frames[: self.frames.index(self.users[0])] if self.users else self.frames
        in_c10d = [frame.function for frame in below if frame.file.endswith("distributed_c10d.py")]
        named = next((match for name in reversed(in_c10d) if (match := _COLLECTIVE.fullmatch(name))), None)
        functions = [frame.function for frame in below]
        if named:
            syncs_metric = "_sync_dist" in functions
            entry = "compute" if syncs_metric else next(name for name in reversed(functions) if "wrap" not in name)
            within = next((frame.function for frame in below if not is_plumbing(frame.file.replace("/", "."))), "")
            call_site = CallSite(self.users, entry, within, metric="a metric" * syncs_metric)
            return Call(Signature(named[1], peer=self.peer), call_site)
        purpose = {"_engine_run_backward": "ddp-backward", "_distributed_broadcast_coalesced": "ddp-buffers"}
        found = purpose.get(functions[0]) if functions and self.still else None
        return Call(Signature("all_reduce"), CallSite(self.users, purpose=found)) if found else None
