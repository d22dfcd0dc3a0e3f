"""Takes out of a run what must not reach a public bug report."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..run import Run
from . import secret_search
from .addresses import HOST, without_addresses
from .secret_search import Span
from .secrets import can_be_secret, named

SECRET = "<secret>"
MOST_DEPTH = 100  # far below Python's limit on recursion
_MOST_PASSES = 4

_ALLOWED_VARIABLES = re.compile(
    r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|PYTORCH_(CUDA_)?ALLOC|GLOO)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)"
    r"|OMP_NUM_THREADS|WORLD_SIZE|SLURM_(NNODES|NTASKS)"
)
_ANY_HOME = r"(?<![\w.~])/(?:home|Users)/[^/\s\"':]+"
# These say nothing about anyone, and are ordinary words in a finding.
_COMMON_NAMES = {"", "root", "user", "admin", "runner", "ubuntu", "localhost", "127.0.0.1"}
_FIXED_VOCABULARY = set("code severity quantity status kind stopped started operation versions driver".split())


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.encode(errors="replace").decode()
        for name, value in sorted(environment.items())
        if _ALLOWED_VARIABLES.fullmatch(name) and not can_be_secret(value, named(name))
    }


class Redactor:
    def __init__(
        self,
        homes: Iterable[str] = (),
        users: Iterable[str] = (),
        hosts: Iterable[str] = (),
        secrets: Iterable[str] = (),
    ) -> None:
        secrets = sorted(set(secrets), key=len, reverse=True)
        known = [re.escape(each) for each in secrets]
        # A long secret is known by its start, as a line may have been cut in the middle of it.
        known += [re.escape(each[:12]) + r"[\w+/=.-]*" for each in secrets if len(each) >= 20 and "://" not in each]
        self._known = re.compile("|".join([SECRET, *known]))  # the mark too, so that nothing is found inside it
        hosts = {name for host in hosts for name in (host, host.partition(".")[0]) if not name.isdigit()}
        own_homes = _any_of({home.rstrip("/") for home in homes}, r"(?<![\w.~])")
        self._homes = re.compile("|".join(filter(None, [own_homes, _ANY_HOME])))
        names = [(_any_of(hosts - _COMMON_NAMES), HOST), (_any_of(set(users) - _COMMON_NAMES), "<user>")]
        self._names = [(re.compile(pattern), replacement) for pattern, replacement in names if pattern]
        self._done: dict[str, str] = {}  # ranks repeat each other

    def text(self, text: str) -> str:
        """Repeated until nothing changes, since taking one thing out can change what its neighbour looks like."""
        if text not in self._done:
            last = text
            for _ in range(_MOST_PASSES):
                before, last = last, self._once(last)
                if last == before:
                    break
            self._done[text] = last
        return self._done[text]

    def _once(self, text: str) -> str:
        text = _blanked(text, [match.span() for match in self._known.finditer(text)] + secret_search.in_text(text))
        text = without_addresses(self._homes.sub("~", text))
        for pattern, replacement in self._names:
            text = pattern.sub(replacement, text)
        return text

    def run(self, run: Run) -> Run:
        fields = {**msgspec.to_builtins(run), "command": self._command(run.command)}
        if run.comparison:
            fields["comparison"]["baseline"] = self._command(run.comparison.baseline)
        return msgspec.convert(self._walk(fields), Run)

    def _command(self, command: list[str]) -> list[str]:
        """Takes out what only the word before it gives away."""
        spans, words, at = secret_search.in_command(command), [], 0
        for before, word in zip(["", *command], command, strict=False):
            own = [(max(start - at, 0), end - at) for start, end in spans if start < at + len(word) and end > at]
            is_host = without_addresses(f"{before} {word}").startswith(f"{before} {HOST}")
            words.append(HOST if is_host else _blanked(word, own))
            at += len(word) + 1
        return words

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self._walk(each) for each in value]
        if isinstance(value, dict):
            return {key: self._field(key, each) for key, each in value.items()}
        return value

    def _field(self, name: str, value: Any) -> Any:
        if name in _FIXED_VOCABULARY:
            return value
        return self._result(value) if name in ("result", "expected") else self._walk(value)

    def _result(self, value: Any, name: str = "", depth: int = 0) -> Any:
        """A scenario's result is the user's own, with its keys and its depth."""
        if depth > MOST_DEPTH:
            return "…"
        if isinstance(value, str):
            return SECRET if can_be_secret(value, named(name)) else self.text(value)
        if isinstance(value, list | tuple):
            return [self._result(each, name, depth + 1) for each in value]
        if isinstance(value, dict):
            return {self.text(key): self._result(each, key[-100:], depth + 1) for key, each in value.items()}
        return value


def _blanked(text: str, spans: list[Span]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], SECRET]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _any_of(words: set[str], before: str = r"(?<![A-Za-z0-9<])") -> str:
    choices = "|".join(map(re.escape, sorted(words - {""}, key=len, reverse=True)))
    return choices and rf"{before}(?:{choices})(?![A-Za-z0-9]|\.py\b)"
