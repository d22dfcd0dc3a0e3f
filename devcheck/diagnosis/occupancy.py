"""What NVML shows from the outside: which process is on which GPU, and whether it should be."""

from msgspec import Struct

from ..agent.visibility import select_visible
from . import wording
from .findings import Finding, Site, finding

CONTEXT_BYTES = 1 << 30  # a bare context takes less


class Occupant(Struct):
    pid: int
    used_bytes: int | None = None
    command: str | None = None  # None: no process of that PID can be seen from here
    rank: int | None = None
    local_rank: int | None = None
    job: str = ""  # the same for the ranks of one job
    visible_devices: str | None = None
    visible_uuids: list[str] | None = None  # in CUDA's order; None where that cannot be told


class Gpu(Struct):
    number: int  # NVML's
    uuid: str = ""
    name: str = ""
    total_bytes: int | None = None
    used_bytes: int | None = None
    processes: list[Occupant] = []


class Survey(Struct):
    driver: str | None = None
    gpus: list[Gpu] = []
    unknowns: list[str] = []  # each begins "cannot tell"


def visible_uuids(setting: str | None, by_bus: bool, gpus: list[Gpu]) -> list[str] | None:
    """CUDA counts the fastest GPU first and NVML by bus, so their numbers agree only among GPUs of one model."""
    entries = [entry.strip() for entry in (setting or "").split(",")]
    by_number = setting is None or not all(entry.startswith("GPU-") for entry in entries if entry)
    same_order = by_bus or len({gpu.name for gpu in gpus}) == 1
    if any(entry.startswith("MIG-") for entry in entries) or (
        by_number and not (same_order and all(g.uuid for g in gpus))
    ):
        return None
    uuids = {gpu.number: gpu.uuid for gpu in gpus}
    return list(uuids.values()) if setting is None else [uuids[number] for number in select_visible(setting, uuids)]


def strays(survey: Survey) -> tuple[list[Finding], list[str]]:
    """The findings, and what cannot be told."""
    jobs: dict[str, dict[int, dict[str, Occupant]]] = {}
    for gpu in survey.gpus:
        for each in gpu.processes:
            if each.rank is not None:
                jobs.setdefault(each.job, {}).setdefault(each.rank, {})[gpu.uuid] = each
    numbers = {gpu.uuid: gpu.number for gpu in survey.gpus}
    findings, unknowns = [], []
    for ranks in jobs.values():
        own = {rank: _own_gpu(held, ranks) for rank, held in ranks.items()}
        owners = {uuid: rank for rank, uuid in own.items() if uuid}
        found: dict[str, list[int]] = {}
        for rank, held in sorted(ranks.items()):
            for uuid in held.keys() - {own[rank]}:
                home = held.get(own[rank] or "")
                if own[rank] is None or (uuid not in owners and (held[uuid].used_bytes is None or home is None)):
                    unknowns.append(f"cannot tell whether GPU {numbers[uuid]} is rank {rank}'s own")
                elif uuid in owners or _is_bare_context(held[uuid], home):
                    found.setdefault(uuid, []).append(rank)
        findings += [_finding(strayed, numbers[uuid], owners.get(uuid)) for uuid, strayed in found.items()]
    return findings, unknowns


def _expected(occupant: Occupant) -> str | None:
    visible, local = occupant.visible_uuids or [], occupant.local_rank
    return visible[0] if len(visible) == 1 else visible[local] if local is not None and local < len(visible) else None


def _own_gpu(held: dict[str, Occupant], ranks: dict[int, dict[str, Occupant]]) -> str | None:
    """The GPU at its local rank, unless it plainly works on another that no rank has a claim to."""
    expected = _expected(next(iter(held.values())))
    others = [theirs for theirs in ranks.values() if theirs is not held]
    claimed = {uuid for theirs in others for uuid, each in theirs.items() if _expected(each) == uuid}
    unclaimed = {uuid: each for uuid, each in held.items() if uuid not in claimed}
    if not unclaimed:
        return expected or (next(iter(held)) if len(held) == 1 else None)
    if len(unclaimed) > 1 and any(each.used_bytes is None for each in unclaimed.values()):
        return expected if expected in unclaimed else None
    return max(unclaimed, key=lambda uuid: (unclaimed[uuid].used_bytes or 0, uuid == expected))


def _is_bare_context(occupant: Occupant, home: Occupant | None) -> bool:
    """Anything larger may be a part of a model that spans GPUs on purpose."""
    used = occupant.used_bytes or 0
    return used < CONTEXT_BYTES and bool(home and home.used_bytes and home.used_bytes > 2 * used)


def _finding(ranks: list[int], number: int, owner: int | None) -> Finding:
    whose = "which the job did not select" if owner is None else f"which belongs to rank {owner}"
    help = "call `torch.cuda.set_device(local_rank)` first, and pass `map_location` to `torch.load`"
    summary = f"{wording.do(ranks, 'hold')} memory on GPU {number}, {whose}"
    return finding("stray-context", summary, help, [Site(ranks, "", 0, "", "seen by NVML")], blamed=ranks)
