"""Takes hosts and addresses out of text, and leaves the versions and attributes that look like them."""

import ipaddress
import re

HOST, ADDRESS = "<host>", "<address>"

_PUBLIC_SITES = r"(?:[\w-]{1,62}\.)?(?:pytorch\.org|lightning\.ai|github\.com|huggingface\.co|pypi\.org|nvidia\.com)"
_NOT_PRIVATE = rf"(?!(?:{_PUBLIC_SITES}|localhost|127\.0\.0\.1)(?![\w.-]))"
_NAMES_NO_HOST = r"(?:file|env|s3[an]?|gs|gcs|az|r2|oss|hf|artifact)://"  # a path or a bucket follows
_URL = re.compile(
    rf"\b((?!{_NAMES_NO_HOST})[a-z][a-z0-9+]{{1,15}}://(?:<secret>@)?){_NOT_PRIVATE}[A-Za-z0-9][\w.-]*",
)
_NAMED_HOST = re.compile(
    r"(?i)((?:master[_-]addr|rdzv[_-]endpoint|main[_-]process[_-]ip|\bhost {1,40}:|\bhostname:)[= ]|\bhost=['\"])"
    rf"{_NOT_PRIVATE}\w[\w.-]*"
)
# `@` is also a product of matrices, and part of a metric's name.
_MAIL = re.compile(
    r"(?<![\w.+-])[\w.+-]{1,64}@(?!self\.)[A-Za-z][\w-]{1,62}(?:\.[\w-]{1,62}){0,8}"
    r"\.(?!(?:weight|bias|data|grad|mean|std|real)\b)[a-z]{2,10}\b(?![(\w])"
)
_MAC = re.compile(r"(?<![\w:])(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}(?![\w:])")
_INTERNAL = re.compile(r"(?<![\w.-])(?:[\w-]{1,62}\.){1,8}(?:internal|local|lan|corp|svc)\b(?![(\w]|\.\w)")
_ATTRIBUTE = re.compile(r"(?:self|threading|cfg|config|args|model|layers?\d*|blocks?\d*)\.|.*_")
_HOSTLIKE = re.compile(r"[\d-]|\b(?:lan|corp|svc|cluster|prod|db|nas|nfs|mlflow|registry)\b")
_IPV4 = re.compile(r"(?<![\w.])(?<![=<>~]=)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)")
_IPV6 = re.compile(r"(?<![\w:.])[0-9a-fA-F]{4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])")
_PORT = re.compile(r"\]?:\d|<\d|['\"], \d| port ")
_ABOUT_NETWORK = re.compile(
    r"(?i)(?<![a-z])(?:ip|addr|host|connect|peer|server|client|node|master|resolv|reach|ssh|ping|dns|route|proxy|inet)"
)
_BEFORE_VERSION = re.compile(
    r"(?i)(?:version_*|release|cuda|cudnn|cublas|nccl|tensorrt|driver|cu\d\d|(?:nvidia|opencv|types)[\w-]*)[ '\":=(-]+$"
)


def without_addresses(text: str) -> str:
    text = _NAMED_HOST.sub(rf"\1{HOST}", _URL.sub(rf"\1{HOST}", text))
    text = _INTERNAL.sub(_internal_name, _MAC.sub(ADDRESS, _MAIL.sub(ADDRESS, text)))
    return _IPV6.sub(_address, _IPV4.sub(_address_or_version, text))


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 60) : match.start()].rpartition("\n")[2]


def _has_port(match: re.Match[str]) -> bool:
    return bool(_PORT.match(match.string, match.end()))


def _internal_name(match: re.Match[str]) -> str:
    likely = _HOSTLIKE.search(match[0]) or _ABOUT_NETWORK.search(_before(match)[-24:] + match[0])
    return HOST if _has_port(match) or (likely and not _ATTRIBUTE.match(match[0])) else match[0]


def _address_or_version(match: re.Match[str]) -> str:
    major, minor, *_ = map(int, match[0].split("."))
    before = _before(match)
    small = major < 10 and minor < 40 and not _ABOUT_NETWORK.search(before)
    is_version = major == 0 or (not _has_port(match) and (small or _BEFORE_VERSION.search(before)))
    return match[0] if is_version else _address(match)


def _address(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if address.is_loopback or address.is_unspecified else ADDRESS
