"""Takes out of a run what must not reach a public bug report."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from .run import Run

SECRET, HOST = "<secret>", "<host>"
SHORTEST_SECRET = 6

_ALLOWED_VARIABLES = re.compile(
    r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|PYTORCH_(CUDA_)?ALLOC|GLOO)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)"
    r"|OMP_NUM_THREADS|WORLD_SIZE|SLURM_(NNODES|NTASKS)"
)
_SECRET_WORD = r"(?:password|passwd|passphrase|pwd|secret|token|credentials?|auth|authorization|cookie|signature|sig"
_SECRET_WORD += r"|(?:api|access|private|secret|license|account|wandb)[_-]?key(?:[_-]id)?)"
_SECRET_VARIABLE = re.compile(
    r"PASSW|SECRET|TOKEN(?!IZER)|CREDENTIAL|(^|_)(KEY|AUTH|PASS|PAT|DSN|COOKIE|WEBHOOK)(_|$)|APIKEY", re.I
)
_SECRET_OPTION = re.compile(rf"--?(?:[\w.-]{{0,40}}[_.-])?(?:{_SECRET_WORD}|key)", re.I)
# A tokenizer's special tokens are no secrets.
_NAME = rf"(?<![A-Za-z0-9])(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_){_SECRET_WORD}"
_PUBLIC_SITES = r"(?:[\w-]+\.)?(?:pytorch\.org|lightning\.ai|github\.com|huggingface\.co|pypi\.org|nvidia\.com)"
_NAMES_A_HOST = r"(?:master[_-]addr|rdzv[_-]endpoint|main[_-]process[_-]ip|\bhost +:|\bhostname:)"
_NOT_PRIVATE = rf"(?!(?:{_PUBLIC_SITES}|localhost|127\.0\.0\.1)(?![\w.-]))"

_PATTERNS = [
    (r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z)", SECRET),
    (r"(?<=://)[^/\s]{1,300}@", f"{SECRET}@"),
    (r"(?i)\b(Bearer|Basic) (?=[\w+/=.~-]*[\d=])[\w+/=.~-]{8,}", rf"\1 {SECRET}"),
    (
        r"\b(?:hf_[A-Za-z0-9]{20}|gh[pousr]_\w{20}|github_pat_|glpat-|sk-[\w-]{16}|xox[abprs]-|AIza[\w-]{20})[\w-]*",
        SECRET,
    ),
    (r"\b(?:A[KS]IA[0-9A-Z]{16}\b|eyJ[\w-]{8,}\.[\w.-]{8,}|wandb_v1_\w+)", SECRET),
    (
        rf"""(?i)({_NAME}["']?\]?\s{{0,3}}(?:: ?str )?[=:,]\s{{0,3}}[bfr]?)(["'])(?:(?!\2)[^\n])+(?=\2|$|\n)""",
        rf"\1\2{SECRET}",
    ),
    (r"""(?i)(login\((?:key ?= ?)?)(["'])[^"'\n]+""", rf"\1\2{SECRET}"),
    (rf"""(?i)({_NAME}(?:=|: ))(?![<"'=]|None|True|False|[\w.]{{1,80}}[(\[])[^\s&,;)"']{{4,}}""", rf"\1{SECRET}"),
    (rf"""(?i)(--(?:[\w-]{{0,40}}[_-])?{_SECRET_WORD} +["']?)(?![<-])[^\s"']+""", rf"\1{SECRET}"),
    (rf"\b((?!file|env)[a-z][a-z0-9+]{{1,15}}://(?:{SECRET}@)?){_NOT_PRIVATE}[A-Za-z0-9][\w.-]*", rf"\1{HOST}"),
    (
        rf"(?i)({_NAMES_A_HOST}[= ]){_NOT_PRIVATE}\w[\w.-]*",
        rf"\1{HOST}",
    ),
    (r"(?<![\w.+-])[\w.+-]{1,64}@[A-Za-z][\w-]{0,62}(?:\.[\w-]{1,62}){0,8}\.[a-z]{2,10}\b(?![(\w])", "<address>"),
    (r"(?<![\w.-])(?!self\.|threading\.)(?:[\w-]{1,62}\.){1,8}(?:internal|local|lan|corp|svc)\b(?![(.\w])", HOST),
    (r"(?<![\w:])(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}(?![\w:])", "<address>"),
    (r"(?<![\w.~])/(?:home|Users)/[^/\s\"':]+", "~"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _PATTERNS]
_IPV4 = re.compile(r"(?<![\w.])(?<!==)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)")
_IPV6 = re.compile(r"(?<![\w:.])[0-9a-fA-F]{4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])")
# These say nothing about anyone, and are ordinary words in a finding.
_COMMON_NAMES = {"", "root", "user", "admin", "runner", "ubuntu", "localhost", "127.0.0.1"}
_FIXED_VOCABULARY = {"code", "severity", "status", "kind", "stopped", "started", "operation", "versions", "driver"}


def allowed(environment: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in sorted(environment) if _ALLOWED_VARIABLES.fullmatch(name)]
    return {
        name: environment[name].encode(errors="replace").decode() for name in names if not _SECRET_VARIABLE.search(name)
    }


def secrets_in(environment: Mapping[str, str], command: list[str]) -> list[str]:
    """Values to take out wherever they turn up again, as in a log or an exception."""
    assigned = [word.partition("=")[::2] for word in command if "=" in word]
    found = [
        value for name, value in [*environment.items(), *assigned] if _SECRET_VARIABLE.search(name.replace("-", "_"))
    ]
    found += [value for option, value in zip(command, command[1:], strict=False) if _SECRET_OPTION.fullmatch(option)]
    found += [
        match[1]
        for value in [*environment.values(), *command]
        for match in re.finditer(r"://[^/:\s]*:([^/\s]+)@", value)
    ]
    return [value for value in found if len(value) >= SHORTEST_SECRET and not value.startswith(("/", "--"))]


class Redactor:
    def __init__(
        self,
        homes: Iterable[str] = (),
        users: Iterable[str] = (),
        hosts: Iterable[str] = (),
        secrets: Iterable[str] = (),
    ) -> None:
        # A long secret is known by its start, as a line may have been cut in the middle of it.
        known = [re.escape(each) for each in sorted(set(secrets), key=len, reverse=True)]
        known += [re.escape(each[:12]) + r"[\w+/=.-]*" for each in secrets if len(each) >= 20]
        hosts = {name for host in hosts for name in (host, host.partition(".")[0]) if not name.isdigit()}
        first = [("|".join(known), SECRET), (_any_of({home.rstrip("/") for home in homes}, r"(?<![\w.~])"), "~")]
        last = [(_any_of(hosts - _COMMON_NAMES), HOST), (_any_of(set(users) - _COMMON_NAMES), "<user>")]
        self._rules = [
            *((re.compile(pattern), replacement) for pattern, replacement in first if pattern),
            *_COMPILED,
            *((re.compile(pattern), replacement) for pattern, replacement in last if pattern),
        ]

    def text(self, text: str) -> str:
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return _IPV6.sub(_address, _IPV4.sub(_address, text))

    def run(self, run: Run) -> Run:
        plain = self._walk(msgspec.to_builtins(run))
        words = plain["command"]
        for at, word in enumerate(words[:-1]):
            if _SECRET_OPTION.fullmatch(word) and not words[at + 1].startswith("--"):
                words[at + 1] = SECRET
            elif self.text(f"{word} {words[at + 1]}").startswith(f"{word} {HOST}"):
                words[at + 1] = HOST
        return msgspec.convert(plain, Run)

    def _walk(self, value: Any, users_own: bool = False) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self._walk(each, users_own) for each in value]
        if isinstance(value, dict) and users_own:
            return {self.text(key): self._walk(each, True) for key, each in value.items()}
        if isinstance(value, dict):
            return {
                key: each if key in _FIXED_VOCABULARY else self._walk(each, key in ("result", "expected"))
                for key, each in value.items()
            }
        return value


def _any_of(words: set[str], before: str = r"(?<![A-Za-z0-9<])") -> str:
    choices = "|".join(map(re.escape, sorted(words - {""}, key=len, reverse=True)))
    return choices and rf"{before}(?:{choices})(?![A-Za-z0-9]|\.py\b)"


def _address(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if address.is_loopback or address.is_unspecified else "<address>"
