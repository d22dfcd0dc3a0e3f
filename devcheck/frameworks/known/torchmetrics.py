from __future__ import annotations

from ...protocol.values import CallSite
from ..definition import Carried, FrameReader, Framework, MetricMade, Missing, Observer


def _for_missing(missing: Missing) -> str:
    call_site = missing.call_site
    if not call_site.metric or call_site.key:  # a logged one is Lightning's to explain
        return ""
    computes = call_site.entry.endswith("compute")
    if computes and missing.is_known:
        return (
            "call `compute()` on every rank, and build the metric with `compute_with_cache=False`: a rank with no "
            "`update()` since its last `compute()` returns the cached value and does not sync"
        )
    called = "the metric" if call_site.runs_loop else missing.called
    option = "`sync_on_compute=False`" if computes else "`dist_sync_on_step=False`"
    return f"call {called} on every rank and guard only the printing, or build the metric with {option}"


def _for_mismatch(call_site: CallSite, aspect: str) -> str:
    if aspect == "entries":
        return "call `update()` equally often on every rank, or sync with `devcheck.reference.compute(metric)`"
    if call_site.metric and aspect == "subject":
        return "" if call_site.key else "compute the same metrics in the same order on every rank"
    if call_site.metric:
        return "give every rank's state the same dtype and number of dimensions, even a rank that has no data"
    return ""


FRAMEWORK = Framework(
    packages=("torchmetrics",),
    oldest={"torchmetrics": "1.4"},
    observers=tuple(
        Observer("torchmetrics.metric", f"Metric.{method}", lambda metric, /, *_, **__: MetricMade(metric))
        for method in ("__init__", "__setstate__")  # the second makes a copy
    ),
    readers=(
        FrameReader(
            lambda module, code: (module, code.co_name) == ("torchmetrics.metric", "_sync_dist"),
            lambda variables: Carried(metric=variables["self"], states=variables["self"]._reductions),
        ),
        FrameReader(
            lambda module, code: module == "torchmetrics.utilities.data" and "k" in code.co_varnames,
            lambda variables: Carried(state=variables.get("k")),
        ),
    ),
    wrappers={"compute": "compute"},  # it syncs in the wrapper, before the method itself
    remedy_for_missing=_for_missing,
    remedy_for_mismatch=_for_mismatch,
)
