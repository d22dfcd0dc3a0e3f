"""Which process is on which GPU, and whether that is its own."""

from typing import NamedTuple

from msgspec import Struct

from ..protocol.values import Stack
from ..protocol.visibility import select_visible
from .world import World

SETTLED_OPERATIONS = 200  # by then a rank has begun to work on every GPU that it means to use
CONTEXT_BYTES = 1 << 30  # a bare context takes less


class GpuProcess(Struct):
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
    processes: list[GpuProcess] = []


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


class Stray(NamedTuple):
    """A rank's context on a GPU that is not its own."""

    rank: int
    gpu: str  # its name in a finding
    owner: int | None  # None: the job did not select it
    how: str = ""  # the call that made it,
    frames: Stack = ()  # and where, if that is known


class Strays(NamedTuple):
    found: list[Stray]
    unknowns: list[str]


def strays_in_world(world: World, is_final: bool) -> list[Stray]:
    """By what the ranks report."""
    # Until a rank's collectives show which GPU is its own, the one that it computes on may be a stray.
    using = {rank: each for rank, each in world.ranks.items() if each.gpus.contexts and world.size > 1}
    ranks = {
        rank: each
        for rank, each in using.items()
        if is_final or "collective" in each.gpus.reported or not each.gpus.reported
    }
    owners = {uuid: rank for rank, process in ranks.items() for uuid in process.gpus.own}
    found = []
    for rank, process in ranks.items():
        own, is_settled = process.gpus.own, is_final or process.operations >= SETTLED_OPERATIONS
        for uuid, context in process.gpus.contexts.items():
            is_unused = is_settled and uuid not in process.gpus.reported.get("working", {}) and world.is_whole
            if own and uuid not in own and (uuid in owners or is_unused):
                name = f"cuda:{context.index}" if context.number is None else f"GPU {context.number}"
                found.append(Stray(rank, name, owners.get(uuid), context.how, context.frames))
    return found


def strays_in_survey(survey: Survey) -> Strays:
    """By NVML alone."""
    jobs: dict[str, dict[int, dict[str, GpuProcess]]] = {}
    for gpu in survey.gpus:
        for each in gpu.processes:
            if each.rank is not None:
                jobs.setdefault(each.job, {}).setdefault(each.rank, {})[gpu.uuid] = each
    numbers, strays = {gpu.uuid: gpu.number for gpu in survey.gpus}, Strays([], [])
    for ranks in jobs.values():
        own = {rank: _own_gpu(held, ranks) for rank, held in ranks.items()}
        owners = {uuid: rank for rank, uuid in own.items() if uuid}
        for rank, held in sorted(ranks.items()):
            for uuid in held.keys() - {own[rank]}:
                home = held.get(own[rank] or "")
                if own[rank] is None or (uuid not in owners and (held[uuid].used_bytes is None or home is None)):
                    strays.unknowns.append(f"cannot tell whether GPU {numbers[uuid]} is rank {rank}'s own")
                elif uuid in owners or _is_bare_context(held[uuid], home):
                    strays.found.append(Stray(rank, f"GPU {numbers[uuid]}", owners.get(uuid)))
    return strays


def _expected(gpu_process: GpuProcess) -> str | None:
    visible, local = gpu_process.visible_uuids or [], gpu_process.local_rank
    return visible[0] if len(visible) == 1 else visible[local] if local is not None and local < len(visible) else None


def _own_gpu(held: dict[str, GpuProcess], ranks: dict[int, dict[str, GpuProcess]]) -> str | None:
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


def _is_bare_context(gpu_process: GpuProcess, home: GpuProcess | None) -> bool:
    """Anything larger may be a part of a model that spans GPUs on purpose."""
    used = gpu_process.used_bytes or 0
    return used < CONTEXT_BYTES and bool(home and home.used_bytes and home.used_bytes > 2 * used)
