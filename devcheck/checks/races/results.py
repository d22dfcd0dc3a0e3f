"""`unwaited-result`: a tensor is used while a collective or a copy may still be at work on it."""

from collections.abc import Iterator

from ...model.views import JobView
from ...protocol.races import UnwaitedRecord
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, job_check

UNWAITED_RESULT = Code("unwaited-result", "warning")


@job_check(Stage.WRONG_MODEL, supersedes=["diverging_replicas"])
def unwaited_results(view: JobView) -> Iterator[Finding]:
    by_issue: dict[object, dict[int, UnwaitedRecord]] = {}
    for event in view.job.events(UnwaitedRecord):
        by_rank = by_issue.setdefault(event.record.issued_at[:1], {})
        by_rank.setdefault(event.moment.process.assigned_rank or 0, event.record)
    for by_rank in by_issue.values():
        first, ranks = by_rank[min(by_rank)], sorted(by_rank)
        use = wording.do(ranks, f"{'change' if first.is_changed else 'read'} a tensor")
        if first.operation:
            summary = f"{use} before the `wait()` of its asynchronous `{first.operation}()`"
            help = "keep what the call returns, and call its `wait()` before "
            help += "this line" if first.frames else "the tensor is used"
        else:
            summary = f"{use} that a `non_blocking` copy from the GPU may not have filled yet"
            help = "call `torch.cuda.synchronize()` before this line, or copy without `non_blocking=True`"
        sites = [view.scripts.site(ranks, first.frames), view.scripts.site(ranks, first.issued_at, "began it here")]
        sites = [site for site in sites if site.file]
        yield UNWAITED_RESULT(summary, help, sites, ["on a GPU, the values then depend on timing"], blamed=ranks)
