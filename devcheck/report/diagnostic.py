"""A finding in the shape of a compiler's diagnostic."""

from rich.text import Text

from ..checks import wording
from ..checks.findings import Finding
from ..model.scripts import Site
from .text import one_line

COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def headline(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity}[{finding.code}]", COLOURS[finding.severity]), ": ", (one_line(finding.summary), "bold")
    )


def render(finding: Finding) -> Text:
    lines = [headline(finding)]
    width = max((len(_who(site)) for site in finding.sites), default=0)
    # A stall is told by its whole stacks; elsewhere the line says enough.
    lines += [render_site(site, finding.code == "stall", width) for site in finding.sites]
    lines += [Text.assemble(("  note", "bold"), f": {one_line(note)}") for note in finding.notes]
    lines.append(Text.assemble(("  help", "bold green"), f": {one_line(finding.help)}"))
    return Text("\n").join(lines)


def _who(site: Site) -> str:
    return wording.ranks(site.ranks) if site.ranks else ""


def render_site(site: Site, with_callers: bool, width: int = 0) -> Text:
    lines = [Text.assemble("  ", (_who(site).ljust(width), "bold blue"), "   ", one_line(location(site)))]
    digits = len(str(site.line))
    lines += [Text.assemble((f"     {number:>{digits}} | ", "blue"), one_line(text)) for number, text in site.source]
    lines += [Text(f"     called from {one_line(caller)}", "dim") for caller in site.callers[:8] * with_callers]
    return Text("\n").join(lines)


def location(site: Site) -> str:
    place = f"{site.file}:{site.line}" if site.file else ""
    place += f" in {site.function}" if site.function not in ("", "<module>") else ""
    return ", ".join(filter(None, [place, site.label]))
