"""Wrapping other libraries' functions, once the user has imported them."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from .writing.journal import contained

Hook = Callable[[Any], None]

is_traced: Callable[[], bool] = bool  # by `torch.compile`; see compiler.py


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. A name that this release lacks is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced():  # `torch.compile` must find the code that it would find without devcheck
            return original(*args, **kwargs)
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    setattr(owner, name, wrapper)


def wrap_native(kind: type, name: str, around: Callable[..., Any]) -> None:
    """`wrap`, for a method of a class that is written in C and refuses new attributes."""
    import ctypes

    holder = SimpleNamespace(method=getattr(kind, name, None))
    if holder.method is not None:
        wrap(holder, "method", around)
        gc.get_referents(vars(kind))[0][name] = holder.method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def hide_own_frames(error: BaseException) -> None:
    """The user's traceback should read as it does without devcheck."""
    trace = error.__traceback__
    while trace is not None and str(trace.tb_frame.f_globals.get("__name__")).startswith("_devcheck"):
        trace = trace.tb_next
    error.__traceback__ = trace


def before(owner: Any, name: str, observe: Callable[..., Any]) -> None:
    """Show each call's arguments to `observe`, which cannot break the call."""
    safely = contained(observe)

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        safely(*args, **kwargs)
        return original(*args, **kwargs)

    wrap(owner, name, around)


def named_arguments(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(inspect.signature(function).parameters, args)), **kwargs}


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _finder.hooks.pop(self._name, []):
            contained(hook)(module)


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader, name)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def after_import(name: str, hook: Hook) -> None:
    if name in sys.modules:
        contained(hook)(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks.setdefault(name, []).append(hook)


def release() -> tuple[int, ...]:
    """The major and minor version of torch."""
    return tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])
