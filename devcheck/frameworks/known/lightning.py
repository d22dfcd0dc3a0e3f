"""PyTorch Lightning and Fabric, under both of their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...protocol.values import CallSite
from ..definition import Carried, Decision, FrameReader, Framework, Logged, Missing, Observer

_TRAINERS, _FABRICS = ("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")
_RESULTS = "trainer.connectors.logger_connector.result"


def _logged(_: Any, metadata: Any, *__: Any, **___: Any) -> Logged:
    return Logged(metadata.name)


def _early_stopping(callback: Any, current: Any) -> Decision:
    return Decision("early-stopping", current, callback.monitor)


def _checkpoint(callback: Any, *args: Any, current: Any = None, **_: Any) -> Decision | None:
    value = args[-1] if current is None and args else current
    return None if callback.save_top_k == -1 else Decision("checkpoint", value, callback.monitor)  # -1 keeps all


_OBSERVED: list[tuple[str, str, Any]] = [
    (_RESULTS, "_ResultMetric.__init__", _logged),
    (_RESULTS, "ResultMetric.__init__", _logged),  # in older releases
    ("callbacks.early_stopping", "EarlyStopping._evaluate_stopping_criteria", _early_stopping),
    ("callbacks.model_checkpoint", "ModelCheckpoint.check_monitor_top_k", _checkpoint),
]


def _logged_key(variables: Mapping[str, Any]) -> Carried:
    meta = getattr(variables.get("self"), "meta", None)
    return Carried(key=meta.name if meta else "")


def _for_missing(missing: Missing) -> str:
    call_site = missing.call_site
    if call_site.key:
        return f"log `{call_site.key}` on every rank, or log it with `rank_zero_only=True` and without `sync_dist=True`"
    if call_site.runs_loop and call_site.within.startswith("EarlyStopping"):
        return "log the key that `EarlyStopping` monitors on every rank, with `sync_dist=True`"
    return ""


def _for_mismatch(call_site: CallSite, aspect: str) -> str:
    if call_site.key and aspect == "subject":
        return "log the same keys in the same order on every rank, with a metric object for a key that may be empty"
    return ""


FRAMEWORK = Framework(
    packages=("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    oldest={"lightning": "2.4", "pytorch_lightning": "2.4"},
    harmless_threads=(
        *(f"{package}.callbacks.progress" for package in _TRAINERS),
        *(f"{package}.strategies.launchers" for package in _FABRICS),
    ),
    observers=tuple(
        Observer(f"{package}.{module}", function, event)
        for package in _TRAINERS
        for module, function, event in _OBSERVED
    ),
    readers=(
        FrameReader(
            lambda module, code: module.endswith(_RESULTS) and code.co_name in ("update", "compute"), _logged_key
        ),
        # torchmetrics goes through a metric's states with this module's function.
        FrameReader(
            lambda module, code: module.endswith("core.apply_func") and "k" in code.co_varnames,
            lambda variables: Carried(state=variables.get("k")),
        ),
        FrameReader(
            lambda module, code: code.co_name == "_update_learning_rates" and "lightning" in module,
            lambda variables: Carried(monitored=variables.get("monitor_key") or ""),
        ),
    ),
    loops=("Trainer.fit", "Trainer.validate", "Trainer.test", "Trainer.predict"),
    purposes={("trainer.trainer", "save_checkpoint"): "save", ("fabric.fabric", "save"): "save"},
    steps=(("training_epoch_loop", "advance"),),
    hook_callers=(
        ("trainer.call", "_call_callback_hooks"),
        ("trainer.call", "_call_lightning_module_hook"),
        ("trainer.trainer", "_call_callback_hooks"),  # in older releases
        ("trainer.trainer", "_call_lightning_module_hook"),
    ),
    plumbing=(".lightning_utilities.", ".strategies."),
    rank_guards=(".rank_zero",),
    remedy_for_missing=_for_missing,
    remedy_for_mismatch=_for_mismatch,
)
