"""CUDA graphs. A capture records the operators that run on a GPU and then undoes them; a replay runs them again."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from ...agent.probes.collectives import waits
from ..machine import CPU, thread
from ..tensors import dispatching, limits, mode, places, randomness, rules
from ..tensors.places import Tensor

NOT_PERMITTED = "CUDA error: operation not permitted when stream is capturing"
_SIZED_BY_VALUES = ("nonzero", "masked_select", "_unique2", "unique_dim")
_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_pools = itertools.count(1)


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    results: list[Any]  # where the new values go
    draws: bool = False
    options: Any = None  # of a collective. The operator's own arguments hide the factor of `PREMUL_SUM`.


def _is_on_gpu(tensor: Any) -> bool:
    place = places.of(tensor)
    return place is not None and place.index != CPU


def _is_on_host(tensor: Any) -> bool:
    """Pinned memory is not, as a graph can copy from it."""
    place = places.of(tensor)
    return place is not None and place.index == CPU and not place.pinned


def _as_captured(tensor: Any) -> Any:
    """The memory and layout that it has now. The value of a tensor on the host becomes part of the graph."""
    return tensor.data.clone() if _is_on_host(tensor) else tensor.data


class Capture(dispatching.Unnoticed):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._before: dict[int, tuple[Any, Any]] = {}  # each storage that is written, and what it held

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass comes back with the operators on what it wraps
        kwargs, is_native = kwargs or {}, isinstance(operator, torch._ops.OpOverload)
        with torch._C.DisableTorchFunction():
            tensors = list(rules.tensors_in([*args, *kwargs.values()]))
            is_traced = any(map(torch._C._get_dispatch_mode, _TRACERS))
            if (
                is_traced
                or (tensors and all(map(_is_on_host, tensors)))
                or (is_native and dispatching.moves_no_data(operator))
            ):
                return operator(*args, **kwargs)
            if is_native:
                if _needs_the_host(operator, sys._getframe(1)) and any(map(_is_on_gpu, tensors)):
                    raise RuntimeError(NOT_PERMITTED)
                self.protect(dispatching.written_by(operator, args, kwargs))
            given, named = tree_map_only(Tensor, _as_captured, (args, kwargs))
            with _as_one_step():
                result = _finished(operator, operator(*args, **kwargs))
            results = [each.data for each in tree_leaves(result) if isinstance(each, Tensor)]
            draws = is_native and torch.Tag.nondeterministic_seeded in operator.tags
            self.steps.append(Step(operator, given, named, results, draws, waits.acting_thread().options))
            return result

    def protect(self, written: Any) -> None:
        for storage in (each for tensor in rules.tensors_in(list(written)) for each in places.storages(tensor)):
            if storage._cdata not in self._before:
                self._before[storage._cdata] = storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)

    def end(self) -> list[Step]:
        """On a GPU nothing runs during a capture. Only now are the results tagged, and so known to be the host's."""
        steps = [step for step in self.steps if not _is_the_hosts(step)]
        for storage, held in self._before.values():
            if storage.nbytes() == held.nbytes():
                storage.copy_(held)
        return steps


def _needs_the_host(operator: Any, caller: FrameType) -> bool:
    """Some of the CPU's kernels read a value that CUDA's do not, so only the program's own `item()` counts."""
    name = operator._schema.name.partition("::")[2]
    return caller.f_code is mode.untouched.__code__ if name == "_local_scalar_dense" else name in _SIZED_BY_VALUES


def _is_the_hosts(step: Step) -> bool:
    has_inputs = bool(list(rules.tensors_in([*step.args, *step.kwargs.values()])))
    is_meta = any(each.is_meta for each in step.results)
    return is_meta or (not has_inputs and bool(step.results) and all(map(_is_on_host, step.results)))


def _finished(function: Any, result: Any) -> Any:
    """A collective's values must be there before the next step, or before they are undone."""
    if getattr(function, "namespace", "") == "c10d":
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    elif getattr(function, "namespace", "") == "_c10d_functional":
        for tensor in rules.tensors_in(result):
            torch.ops._c10d_functional.wait_tensor(tensor)
    return result


_capturing: list[Capture] = []
_in_step: list[None] = []


@contextlib.contextmanager
def _as_one_step() -> Iterator[None]:
    """What a recorded operator launches is not recorded as well."""
    _in_step.append(None)
    try:
        yield
    finally:
        _in_step.pop()


def record_launch(launch: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run what torch's dispatcher does not see, as a step of the graph if one is being captured."""
    if not _capturing or _in_step:
        return launch(*args, **kwargs)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        _capturing[0].protect([*args, *kwargs.values()])
        given, named = tree_map_only(Tensor, _as_captured, (args, kwargs))
        _capturing[0].steps.append(Step(launch, given, named, []))
        return launch(*args, **kwargs)


def is_capturing() -> bool:
    return bool(_capturing)


def pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def _replay(step: Step, index: int) -> None:
    function, args, kwargs, results, draws, options = step
    state = waits.acting_thread()
    outer, state.options = state.options, options
    try:
        made = randomness.call(index, function, args, kwargs) if draws else function(*args, **kwargs)
    finally:
        state.options = outer
    fresh = (each for each in tree_leaves(_finished(function, made)) if isinstance(each, Tensor))
    for result, value in zip(results, fresh):
        if not result.is_set_to(value):
            result.copy_(value)


class CUDAGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._steps: list[Step] | None = None
        self._pool, self._index = pool_handle(), 0

    def capture_begin(self, pool: Any = None, *_: Any, **__: Any) -> None:
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._steps is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool, self._index = pool or self._pool, thread.device
        _capturing.append(Capture().__enter__())

    def capture_end(self) -> None:
        capture = _capturing.pop()
        capture.__exit__()
        with mode.switched(False):
            self._steps = capture.end()

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with mode.switched(False), torch.inference_mode(), torch._C._DisableAutocast():
            for step in self._steps:
                _replay(step, self._index)

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_DRIVER:
            limits.refuse(f"`CUDAGraph.{name}`")
        raise AttributeError(f"'CUDAGraph' object has no attribute '{name}'")


_OF_THE_DRIVER = frozenset(name for name in dir(torch.cuda.CUDAGraph) if name[0] != "_") - set(dir(CUDAGraph))


def install() -> None:
    torch.cuda.CUDAGraph = torch.cuda.graphs.CUDAGraph = CUDAGraph
    torch._C._cuda_isCurrentStreamCapturing = torch.cuda.graphs._cuda_isCurrentStreamCapturing = is_capturing
    torch.cuda.graphs._graph_pool_handle = pool_handle
    if hasattr(torch.accelerator, "Graph"):
        torch.accelerator.Graph.__new__ = limits.refusing("`torch.accelerator.Graph`; `torch.cuda.CUDAGraph` works")
