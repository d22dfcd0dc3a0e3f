"""Says where a call comes from and what it is for, in the words of the framework that makes it."""

from __future__ import annotations

import inspect
import sys
import zlib
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from . import branches, metrics, stacks
from .patching import LIGHTNING_PACKAGES, after_import, before
from .stacks import Frame, module_of

# (end of the module's name, function) -> purpose. The outermost match below the user's line counts.
PURPOSES = {
    ("nn.parallel.distributed", "__init__"): "ddp-init",
    ("nn.parallel.distributed", "_sync_buffers"): "ddp-buffers",
    ("nn.modules._functions", "forward"): "sync-batchnorm",
    ("nn.modules._functions", "backward"): "sync-batchnorm",
    ("_fsdp_collectives", "foreach_all_gather"): "fsdp-gather",
    ("_fsdp_param_group", "wait_for_unshard"): "fsdp-gather",
    ("_fsdp_collectives", "foreach_reduce"): "fsdp-reduce",
    ("trainer.trainer", "save_checkpoint"): "save",
    ("fabric.fabric", "save"): "save",
    ("accelerate.accelerator", "save_state"): "save",
    ("transformers.trainer", "save_model"): "save",
}
_PLUMBING = ("torch.", "contextlib", "functools", "typing_extensions", "lightning_utilities", "_devcheck", "runpy")
_CALLING_FORWARD = (("torch.nn.modules.module", "_call_impl"), ("torch.autograd.function", "apply"))
_BETWEEN_STEPS = "_maybe_log_save_evaluate"  # of the Transformers Trainer
_WRAPPERS = ("wrapper", "wrapped", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "decorator", "_fn")

_log_sites: dict[str, tuple[list[Frame], list[branches.Branch]]] = {}


class Subject(NamedTuple):
    """What a collective carries."""

    metric: str = ""  # the class
    identity: metrics.Identity = metrics.Identity()
    state: str = ""
    key: str = ""

    def fields(self) -> dict[str, Any]:
        frames, taken = _log_sites.get(self.key, ((), ()))
        logged = {"key": self.key, "logged_at": frames, "logged_branches": taken}
        return {"metric": self.metric, "state": self.state, **self.identity._asdict(), **logged}


NOTHING = Subject()


class Path:
    """One call stack, with all that is the same whenever a call comes this way."""

    def __init__(self, frames: list[FrameType], backward: list[FrameType]) -> None:
        """`backward` is the stack of the thread that called it, if `frames` are on a thread of autograd's."""
        self._roles = [(depth, role) for depth, frame in enumerate(frames) if (role := _role(frame))]
        self.has_subject = bool(self._roles)
        foreign = [frame for frame in frames if stacks.owner(frame) != stacks.OWN]
        self.in_reducer = _is_reducer(foreign, on_engine_thread=bool(backward))
        foreign += [frame for frame in backward if stacks.owner(frame) != stacks.OWN]
        users = _users(foreign)
        below = foreign[: foreign.index(users[0])] if users else []
        self.spot = {
            "frames": [stacks.describe(frame) for frame in users],
            "branches": branches.taken(users),
            "entry": _entry(below),
            "within": _within(below),
            "purpose": "ddp-backward" if self.in_reducer else _purpose(below),
            "in_forward": any((module_of(frame), frame.f_code.co_name) in _CALLING_FORWARD for frame in foreign),
            "route": zlib.crc32(repr([(module_of(frame), frame.f_lineno) for frame in below]).encode()),
        }

    def subject(self, innermost: FrameType) -> Subject:
        if not self._roles:
            return NOTHING
        frames = list(stacks.walk(innermost))
        found = {role: stacks.variables(frames[depth]) for depth, role in self._roles if depth < len(frames)}
        key = found["logged"]["self"].meta.name if "logged" in found else ""
        if "metric" not in found:
            return Subject(key=key)
        metric = found["metric"]["self"]
        states = (stacks.variables(frames[depth]).get("k") for depth, role in self._roles if role == "state")
        state = next((state for state in states if isinstance(state, str) and state in metric._reductions), "")
        identity = metrics.Identity(key) if key else metrics.identify(metric, frames)
        return Subject(type(metric).__name__, identity, state, key)


def _users(frames: Iterable[FrameType]) -> list[FrameType]:
    return [frame for frame, _ in stacks.users_among((frame, None) for frame in frames)]


def _role(frame: FrameType) -> str | None:
    module, code = module_of(frame), frame.f_code
    if module == "torchmetrics.metric" and code.co_name == "_sync_dist":
        return "metric"
    if module.endswith(("core.apply_func", "torchmetrics.utilities.data")) and "k" in code.co_varnames:
        return "state"
    logs = module.endswith("logger_connector.result") and code.co_name in ("update", "compute")
    return "logged" if logs and hasattr(stacks.variables(frame).get("self"), "meta") else None


def _is_reducer(frames: list[FrameType], on_engine_thread: bool) -> bool:
    """Straight from the autograd engine, or through a communication hook, whose parameter DDP insists on."""
    engines = (depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "_engine_run_backward")
    depth = next(engines, len(frames) if on_engine_thread else None)
    return depth is not None and (depth == 0 or "bucket" in frames[depth - 1].f_code.co_varnames[:2])


def _is_named(frame: FrameType) -> bool:
    code, name = frame.f_code, frame.f_code.co_name
    passes_on = code.co_flags & inspect.CO_VARARGS and set(code.co_freevars) - {"__class__"}  # a decorator's closure
    return not passes_on and name not in _WRAPPERS and name not in ("handle_torch_function", "<listcomp>", "<dictcomp>")


def _entry(below: list[FrameType]) -> str:
    for frame in reversed(below):
        if "compute" in frame.f_code.co_freevars:  # torchmetrics syncs in its wrapper, before the method itself
            return "compute"
        if _is_named(frame):
            return stacks.function_name(frame)
    return ""


def _purpose(below: list[FrameType]) -> str:
    for frame in reversed(below):
        for (module, function), purpose in PURPOSES.items():
            if frame.f_code.co_name == function and module_of(frame).endswith(module):
                return purpose
    if below and below[0].f_code.co_name == "_pre_forward":
        return "ddp-forward"
    steps = [("training_epoch_loop", "advance"), ("trainer", "training_step"), ("trainer", "_run_epoch")]
    running = {(module_of(frame).rpartition(".")[2], frame.f_code.co_name) for frame in below}
    return "step" if running.intersection(steps) and ("trainer", _BETWEEN_STEPS) not in running else ""


def _within(below: list[FrameType]) -> str:
    """The hook that is running, or else the innermost step of a framework that has a telling name."""
    for inner, frame in zip(below, below[1:]):
        if frame.f_code.co_name in ("_call_callback_hooks", "_call_lightning_module_hook", "call_event"):
            return stacks.function_name(inner)
        if frame.f_code.co_name in ("evaluate", _BETWEEN_STEPS) and module_of(frame) == "transformers.trainer":
            return stacks.function_name(frame)
    for frame in below:
        module = module_of(frame)
        is_plumbing = module.startswith(_PLUMBING) or any(part in module for part in (".strategies.", ".util"))
        if not is_plumbing and _is_named(frame):
            return stacks.function_name(frame)
    return ""


def logged_at(key: str) -> list[Frame]:
    return _log_sites.get(key, ([], []))[0]


def install() -> None:
    metrics.install()
    for package in LIGHTNING_PACKAGES:
        after_import(f"{package}.trainer.connectors.logger_connector.result", _watch_logging)


def _watch_logging(module: Any) -> None:
    # Lightning syncs a logged value long after the `self.log` that the user should be shown.
    for name in ("_ResultMetric", "ResultMetric"):
        if hasattr(module, name):
            before(getattr(module, name), "__init__", _remember_log_site)


def _remember_log_site(_: Any, metadata: Any, *__: Any, **___: Any) -> None:
    users = _users(stacks.walk(sys._getframe(1)))
    _log_sites[metadata.name] = [stacks.describe(frame) for frame in users], branches.taken(users)
