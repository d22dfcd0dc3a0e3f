"""A finding in the shape of a compiler's diagnostic."""

from rich.text import Text

from ..checks import wording
from ..checks.findings import Finding
from ..model.scripts import Site
from .text import one_line

MOST_CALLERS = 8
COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def headline(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity}[{finding.code}]", COLOURS[finding.severity]), ": ", (one_line(finding.summary), "bold")
    )


def render(finding: Finding) -> Text:
    lines = [headline(finding)]
    width = max((len(_who(site)) for site in finding.sites), default=0)
    lines += [render_site(site, width) for site in finding.sites]
    lines += [Text.assemble(("  note", "bold"), f": {one_line(note)}") for note in finding.notes]
    lines.append(Text.assemble(("  help", "bold green"), f": {one_line(finding.help)}"))
    return Text("\n").join(lines)


def _who(site: Site) -> str:
    return wording.ranks(site.ranks) if site.ranks else ""


def render_site(site: Site, width: int = 0) -> Text:
    lines = [Text.assemble("  ", (_who(site).ljust(width), "bold blue"), "   ", one_line(location(site)))]
    digits = len(str(site.line))
    lines += [Text.assemble((f"     {number:>{digits}} | ", "blue"), one_line(text)) for number, text in site.source]
    callers = [f"called from {each}" for each in site.callers]
    if len(callers) > MOST_CALLERS:  # the outermost is the user's script
        callers[MOST_CALLERS - 2 : -1] = [f"… {len(callers) - MOST_CALLERS + 1} more"]
    lines += [Text(f"     {one_line(each)}", "dim") for each in callers]
    return Text("\n").join(lines)


def location(site: Site) -> str:
    place = f"{site.file}:{site.line}" if site.file else ""
    place += f" in {site.function}" if site.function not in ("", "<module>") else ""
    return ", ".join(filter(None, [place, site.label]))
