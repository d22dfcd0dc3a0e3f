import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from . import options


class Format(str, Enum):
    md = "md"
    html = "html"
    json = "json"
    junit = "junit"


_BY_SUFFIX = {".html": Format.html, ".json": Format.json, ".xml": Format.junit}


def report(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN_DIR]...", help="A saved run, or one for each node.  [default: the latest]"),
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", help="[default: by the name of FILE, or md]")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="[default: stdout]")] = None,
) -> None:
    """A saved run as a redacted report."""
    from ..report import html_report, json_report, junit, markdown
    from ..report.redaction import Redactor
    from ..supervisor import folder

    options.require_writable(output, "-o")
    located = list(dict.fromkeys(folder.locate(each).resolve() for each in folders or [None]))  # type: ignore[list-item]
    if len(located) == 1:
        run = folder.load(located[0])
    else:
        from ..supervisor.merging import merged

        run = folder.redacted(merged(located))
    renderers = {Format.md: markdown, Format.html: html_report, Format.json: json_report, Format.junit: junit}
    chosen = renderers[form or _BY_SUFFIX.get(output.suffix if output else "", Format.md)]
    content = chosen.render(Redactor().run(run)).encode(errors="replace")  # again, by this release's patterns
    output.write_bytes(content) if output else sys.stdout.buffer.write(content)
