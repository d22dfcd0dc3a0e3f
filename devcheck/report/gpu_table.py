"""Who holds memory on which GPU, as rows of text."""

from ..checks import wording
from ..checks.outcome import GpuTable, Holding
from ..model.gpus import Survey

USED = {"none": "", "virtual": ", on virtual GPUs", "real": ", on real GPUs"}


def size(count: int | None) -> str:
    return "? MiB" if count is None else f"{count >> 20:,} MiB"


def tells_anything(table: GpuTable) -> bool:
    """More than that each rank has a GPU of its own."""
    is_shared = len({each.gpu for each in table.holdings}) < len(table.holdings)
    return is_shared or any(each.own is False or each.used_bytes is not None for each in table.holdings)


def rows(table: GpuTable) -> list[list[str]]:
    """A header, then a row for each set of ranks that use their nodes' GPUs alike."""
    gpus = sorted({holding.gpu for holding in table.holdings})
    cells: dict[int, dict[int, str]] = {}
    for holding in table.holdings:
        cells.setdefault(-1 if holding.rank is None else holding.rank, {})[holding.gpu] = _cell(holding)
    outside = cells.pop(-1, None)
    folded = sorted(wording.fold(cells, lambda held: tuple(sorted(held.items()))), key=lambda side: side[0])
    named = [(wording.ranks(ranks), held) for ranks, held in folded] + ([("no rank", outside)] if outside else [])
    return [
        ["", *(f"GPU {gpu}" for gpu in gpus)],
        *([name, *(held.get(gpu, "-") for gpu in gpus)] for name, held in named),
    ]


def _cell(holding: Holding) -> str:
    role = {True: "own", False: "also", None: "used"}[holding.own]
    return role if holding.used_bytes is None else f"{role}, {size(holding.used_bytes)}"


def survey_lines(survey: Survey) -> list[str]:
    numbers = {gpu.uuid: str(gpu.number) for gpu in survey.gpus}
    lines = []
    for gpu in survey.gpus:
        lines.append(f"GPU {gpu.number}  {gpu.name}  {size(gpu.used_bytes)} of {size(gpu.total_bytes)}  {gpu.uuid}")
        for each in gpu.processes:
            rank = "no rank" if each.rank is None else f"rank {each.rank}"
            sees = "?" if each.visible_uuids is None else ",".join(numbers[uuid] for uuid in each.visible_uuids)
            known = "not visible from here" if each.command is None else f"{rank}  sees GPUs {sees}  {each.command}"
            lines.append(f"  PID {each.pid}  {size(each.used_bytes)}  {known}")
    return lines
