"""`repeated-shuffle` and `inconsistent-dataset`: a `DistributedSampler` does not share out what it is meant to."""

from collections.abc import Iterator

from ...model.views import WorldView
from ...protocol.training import SharingRecord, ShuffleRecord
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, check

REPEATED_SHUFFLE, INCONSISTENT_DATASET = Code("repeated-shuffle", "warning"), Code("inconsistent-dataset", "warning")
CONVINCING = 4  # equal passes while the job runs, as it may go through its data to warm up; at its end two will do


def _repeats(passes: list[ShuffleRecord]) -> bool:
    """A data set may shuffle itself, so some part of the batches must be seen to come again. Labels will do."""
    first = passes[0]
    varying = [at for at, pair in enumerate(zip(first.first, first.second, strict=False)) if len({*pair, 0}) == 3]
    return len({each.order for each in passes}) == 1 and any(
        len({(*each.first[at : at + 1], *each.second[at : at + 1]) for each in passes}) == 1 for at in varying
    )


@check(Stage.WASTE)
def repeated_orders(view: WorldView) -> Iterator[Finding]:
    repeating: dict[int, list[ShuffleRecord]] = {}
    for rank, records in view.records(ShuffleRecord).items():
        for series in {each.series for each in records}:
            passes = [each for each in records if each.series == series]
            if len(passes) >= (2 if view.is_final else CONVINCING) and _repeats(passes):
                repeating.setdefault(rank, passes)
    if repeating:
        passes = repeating[min(repeating)]
        summary = f"{wording.do(repeating, 'train')} on the same batches in the same order in every epoch"
        note = f"the `DistributedSampler` shuffles, but began each of the first {len(passes)} passes from the same seed"
        site = view.scripts.site(list(repeating), passes[-1].frames)
        yield REPEATED_SHUFFLE(
            summary, "call `sampler.set_epoch(epoch)` before each epoch's loop", [site], [note], blamed=[]
        )


def _difference(by_rank: dict[int, SharingRecord]) -> tuple[str, str] | None:
    """What differs, and the remedy."""
    columns = list(zip(*(each.columns for each in by_rank.values()), strict=False))
    reordered = [each[0] for each in columns if len({column.ordered for column in each}) > 1]
    if any(column.kind == "split" for column in reordered):
        help = "split with one seed on every rank, as in `random_split(…, generator=torch.Generator().manual_seed(0))`"
        return "each has drawn another subset, so what one holds out another may train on", help
    # One column in the same order on every rank shows that the samples are, and that the others only augment them.
    is_same_data = all(len({(column.name, column.unordered) for column in each}) == 1 for each in columns)
    data = next((column for column in reordered if column.kind == "data"), None)
    if data and is_same_data and len(reordered) == len(columns):
        name = f"`{data.name}`" if data.name else "it"
        help = "sort it, or shuffle it with one seed on every rank"
        return f"{name} holds the same samples in another order on each", help
    orders = {each.order for each in by_rank.values()}
    if len(orders) > 1 and None not in orders and not reordered:
        return "each shuffles it with another seed", "give `DistributedSampler` the same `seed` and epoch on every rank"
    return None


@check(Stage.WRONG_MODEL)
def differing_datasets(view: WorldView) -> Iterator[Finding]:
    by_series: dict[str, dict[int, SharingRecord]] = {}
    for rank, records in view.records(SharingRecord).items():
        for record in records:
            by_series.setdefault(record.series, {})[rank] = record
    for by_rank in by_series.values():
        if difference := _difference(by_rank):
            first = by_rank[min(by_rank)]
            summary = f"{wording.ranks(by_rank)} share out a data set that is not the same on each: {difference[0]}"
            note = "a `DistributedSampler` deals out positions, so their shares overlap and some samples are never seen"
            site = view.scripts.site(list(by_rank), first.split_at or first.frames)
            yield INCONSISTENT_DATASET(summary, difference[1], [site], [note], blamed=[])
            return
