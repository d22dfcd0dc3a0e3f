"""Every framework in this folder, and what they say together."""

from __future__ import annotations

from collections.abc import Iterable

from ..discovery import modules_in
from .definition import Framework, Function

FRAMEWORKS: list[Framework] = [each.FRAMEWORK for each in modules_in(f"{__package__}.known")]

PACKAGES = frozenset(package for each in FRAMEWORKS for package in each.packages)
OLDEST = {package: release for each in FRAMEWORKS for package, release in each.oldest.items()}
ACTIVITIES = {purpose: phrase for each in FRAMEWORKS for purpose, phrase in each.activities.items()}
PURPOSES = {function: purpose for each in FRAMEWORKS for function, purpose in each.purposes.items()}
LOOPS = tuple(method for each in FRAMEWORKS for method in each.loops)
PLUMBING = tuple(part for each in FRAMEWORKS for part in each.plumbing)


def matching(functions: Iterable[Function], module: str, function: str) -> Function | None:
    return next((each for each in functions if function == each[1] and module.endswith(each[0])), None)


def is_plumbing(module: str) -> bool:
    return any(part in f".{module}." for part in PLUMBING)


def is_too_old(package: str, release: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(".")[:2] if part.isdecimal()]

    return bool(numbers(release)) and numbers(release) < numbers(OLDEST.get(package, "0"))
