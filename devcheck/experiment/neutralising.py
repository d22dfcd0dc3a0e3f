"""Switches off, in both runs, what makes a right job differ from one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..agent.patching import wrap
from .exchange import say

MOST_LOSS_SCALE = 256.0
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split()


def _dropout(original: Callable[..., Any], input: Any, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
    if p:
        say("dropout")
    return original(input, 0.0, *args, **kwargs)


def _attention(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("dropout_p", 0) or any(args[4:5]):
        say("dropout")
    return original(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)


def _recurrent(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if module.dropout:
        say("dropout")
        module.dropout = 0.0
    return original(module, *args, **kwargs)


def _sync_batch_norm(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    was_training, module.training = module.training, module.training and module.running_mean is None
    try:
        return original(module, *args, **kwargs)
    finally:
        module.training = was_training


def _batch_norm(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    names = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
    given = {**dict(zip(names, args)), **kwargs}
    if given.get("training"):
        say("batch-statistics" if given["running_mean"] is None else "batch-norm")
    return original(**{**given, "training": given["running_mean"] is None})


def _scale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A large scale overflows at other steps for other batches, and those steps are skipped."""
    if scaler._enabled and scaler._scale is None and scaler._init_scale > MOST_LOSS_SCALE:
        say("loss-scale")
        scaler._init_scale = MOST_LOSS_SCALE
    return original(scaler, *args, **kwargs)


def _compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    torch.compiler.set_stance("force_eager")
    return original(*args, **kwargs)


def install() -> None:
    for name in _DROPOUTS:
        wrap(F, name, _dropout)
    wrap(torch, "dropout", _dropout)
    wrap(F, "scaled_dot_product_attention", _attention)
    for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        wrap(kind, "forward", _recurrent)
    wrap(torch.nn.SyncBatchNorm, "forward", _sync_batch_norm)
    wrap(F, "batch_norm", _batch_norm)
    wrap(torch.amp.GradScaler, "scale", _scale)
    wrap(torch, "compile", _compile)
