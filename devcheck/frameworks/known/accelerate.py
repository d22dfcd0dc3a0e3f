from __future__ import annotations

from ...protocol.values import CallSite
from ..definition import Framework, Launching, Observer


def _for_mismatch(call_site: CallSite, aspect: str) -> str:
    if call_site.entry.startswith("Accelerator.gather") and aspect == "size":
        return "pad first, with `accelerator.pad_across_processes(tensor, dim=...)`, or gather with `gather_object`"
    return ""


FRAMEWORK = Framework(
    packages=("accelerate",),
    oldest={"accelerate": "1.0"},
    observers=(Observer("accelerate.commands.launch", "simple_launcher", lambda *_, **__: Launching()),),
    purposes={("accelerate.accelerator", "save_state"): "save"},
    remedy_for_mismatch=_for_mismatch,
)
