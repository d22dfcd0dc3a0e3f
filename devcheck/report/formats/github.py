"""Findings as GitHub Actions annotations, each on its line."""

import posixpath

from ..run import Run
from ..text import printable

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def annotations(run: Run, folder: str) -> str:
    """`folder` leads from the repository to where the command ran. A scenario's expected finding is no news."""
    lines = []
    for finding in run.outcome.findings if run.outcome else []:
        site = next((site for site in finding.sites if site.file), None)
        place = {"file": posixpath.normpath(posixpath.join(folder, site.file)), "line": str(site.line)} if site else {}
        message = f"{finding.summary}\nhelp: {finding.help}"
        lines.append(_command(_LEVELS[finding.severity], {**place, "title": f"devcheck: {finding.code}"}, message))
    for result in run.scenarios:
        if result.status == "failed":
            lines.append(_command("error", {"title": f"devcheck: {result.name}"}, result.reason))
    return "".join(lines)


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _command(level: str, properties: dict[str, str], message: str) -> str:
    listed = (f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items())
    return f"::{level} {','.join(listed)}::{_escaped(message)}\n"
