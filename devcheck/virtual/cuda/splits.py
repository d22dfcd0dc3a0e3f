"""Under `device_id=`, a new group is split from its parent, which holds up every rank of the parent until all come."""

from __future__ import annotations

import collections
import functools
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from ...agent.devices import has_nccl

counts: collections.Counter[str] = collections.Counter()  # by the name of the parent


def source_of(group: dist.ProcessGroup, wanted: Any = "nccl") -> Any:
    """The backend that is split, if the group has NCCL and that is `wanted`."""
    is_split = has_nccl(str(dist.get_backend(group))) and has_nccl(str(wanted))
    backend = group._get_backend(torch.device("cuda")) if is_split else None
    return getattr(backend, "wrapped_pg", backend)  # under `TORCH_DISTRIBUTED_DEBUG=DETAIL`


def _group_of(backend: Any) -> dist.ProcessGroup:
    for group in c10d._world.pg_map:
        if source_of(group) is backend:
            return group
    raise AttributeError("only NCCL's backend has this")


def meet(source: Any, device: Any = None) -> None:
    parent = _group_of(source)
    counts[parent.group_name] += 1
    store, key = c10d._get_process_group_store(parent), f"devcheck/split/{counts[parent.group_name]}"
    store.set(f"{key}/{source.rank()}", "")
    store.wait([f"{key}/{rank}" for rank in range(source.size())])


def split(parent: dist.ProcessGroup, ranks: list[int], timeout: timedelta, name: str, description: str | None) -> Any:
    meet(source_of(parent))
    if parent.rank() not in ranks:
        return None
    store = dist.PrefixStore(f"{name}/", c10d._get_process_group_store(parent))
    place = ranks.index(parent.rank()), len(ranks)
    group, backend = dist.ProcessGroup(store, *place), dist.ProcessGroupGloo(store, *place, timeout)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.NCCL, backend)
    group._set_group_name(name)
    group._set_group_desc(description or "undefined")
    return group


def _split_backend(source: Any, store: Any, ranks: list[int], options: Any) -> Any:
    meet(source)
    return dist.ProcessGroupGloo(store, ranks.index(dist.get_rank()), len(ranks), options._timeout)


def install() -> None:
    c10d._get_split_source = functools.wraps(c10d._get_split_source)(lambda *args: source_of(*args))
    gloo = dist.ProcessGroupGloo
    gloo.perform_nocolor_split, gloo.split = meet, _split_backend
    gloo.comm_split_count = property(
        lambda backend: functools.partial(counts.__getitem__, _group_of(backend).group_name)
    )
    gloo.uid = property(lambda backend: zlib.crc32(_group_of(backend).group_name.encode()))
    gloo._Options.__deepcopy__ = lambda options, _: options  # torch copies a parent's, and `split` ignores them
