"""Calls an operator past the agent's kernel, on a torch whose operators run hooks that must not be skipped.

The kernel's dispatch key is switched off for this thread. The backend needs that key to make tensors, so the group's
first hook switches it on again. No Python runs in between, where a signal handler would find it off.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_FIRST_HOOK = -(1 << 62)  # hooks run in the order of their ids

_set_excluded = partial(torch._C._dispatch_tls_set_dispatch_key_excluded, torch._C.DispatchKey.BackendSelect)
_switch_off, _switch_on = partial(_set_excluded, True), partial(_set_excluded, False)
_hook = partial(next, iter(_switch_on, True))  # `_switch_on`, as a native function that ignores its argument


def prepare(process_group: Any) -> None:
    """Before its first use: hooks may not change while another thread runs them."""
    process_group.register_pre_hook(_FIRST_HOOK, _hook)


def call(method: Callable[..., Any], *args: Any) -> Any:
    try:
        _, work = map(partial.__call__, (_switch_off, partial(method, *args)))
    except BaseException:  # it may not have come as far as the hook
        _switch_on()
        raise
    return work
