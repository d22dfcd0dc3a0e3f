"""The explanation of each code. Listing them imports no check, which keeps the command line quick."""

from pathlib import Path

from ..errors import DevcheckError


def files() -> dict[str, Path]:
    """By code."""
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("*/*.md"))}


def require_known(code: str) -> str:
    if code not in files():
        raise DevcheckError(f"no finding has the code {code}: the codes are {', '.join(files())}")
    return code


def explanation(code: str) -> str:
    return files()[require_known(code)].read_text("utf-8")


def gist(code: str) -> str:
    """Its severity and the first sentence of its meaning."""
    severity, meaning, *_ = explanation(code).split("\n\n")[1].replace("\n", " ").split(". ")
    return f"{severity}. {meaning.rstrip('.')}."
