"""Makes the baseline's launcher start one process on one GPU, wherever that launcher is called from."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from ..agent.patching import after_import, before, named_arguments, wrap
from ..protocol import environment


def _launch(config: Any, /, *_: Any, **__: Any) -> None:
    config.nproc_per_node = 1


def _connect(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(**{**named_arguments(original, args, kwargs), "devices": 1})


def _data_parallel(original: Callable[..., Any], model: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(model, module, dim=kwargs.get("dim", args[2] if len(args) > 2 else 0))


def _begin_pass(original: Callable[[Any], None], loader: Any) -> None:
    """The padding has been left out already, and Accelerate would cut the last batch to its own idea of it."""
    original(loader)
    loader.remainder = -1


def install() -> None:
    after_import("accelerate.data_loader", lambda module: wrap(module.DataLoaderStateMixin, "begin", _begin_pass))
    if not os.environ.get(environment.IS_DERIVED):
        return
    after_import("torch.distributed.launcher.api", lambda module: before(module, "launch_agent", _launch))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        name = f"{package}.trainer.connectors.accelerator_connector"
        after_import(name, lambda module: wrap(module._AcceleratorConnector, "__init__", _connect))
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.connector", lambda module: wrap(module._Connector, "__init__", _connect))
    wrap(torch.nn.DataParallel, "__init__", _data_parallel)
