"""Users' text, made safe to show."""

import re

# Control characters, the marks that reverse the direction of text, and what UTF-8 and XML cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def head(text: str, characters: int) -> str:
    """For text that is redacted already, or need not be."""
    return text if len(text) <= characters else text[:characters] + "…"


def tail(text: str, characters: int) -> str:
    """Cut between words, so that no half of a secret is left for redaction to miss."""
    return text if len(text) <= characters else "…" + re.sub(r"^\S*", "", text[-characters:])


def log_text(text: str) -> str:
    """Output as a terminal would leave it: without colours, and with only the last state of a progress bar."""
    plain = re.sub(r"\x1b\[[0-9;?]{0,32}[A-Za-z]", "", text.replace("\r\n", "\n"))
    return printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in plain.split("\n"))).strip("\n")
