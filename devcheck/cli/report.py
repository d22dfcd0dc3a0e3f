import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import DevcheckError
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
        typer.Argument(metavar="[RUN]...", help="A run's folder or file, or one for each node.  [default: the latest]"),
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", help="[default: by the name of FILE, or md]")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="[default: stdout]")] = None,
) -> None:
    """A saved run as a redacted report."""
    from ..report import html_report, json_report, junit, markdown
    from ..report.redaction import Redactor
    from ..supervisor import folder

    options.require_writable(output, "-o")
    located = list(dict.fromkeys(folder.locate(each) for each in folders or [None]))  # type: ignore[list-item]
    if output and output.exists() and any(file.exists() and output.samefile(file) for file in located):
        raise DevcheckError(f"-o {output} is the saved run itself: give the report another name")
    if len(located) == 1:
        run = folder.load(located[0])
    else:
        from ..supervisor.merging import merged

        run = folder.redacted(merged(located))
    renderers = {Format.md: markdown, Format.html: html_report, Format.json: json_report, Format.junit: junit}
    chosen = renderers[form or _BY_SUFFIX.get(output.suffix if output else "", Format.md)]
    content = chosen.render(Redactor().run(run)).encode(errors="replace")  # again, by this release's patterns
    output.write_bytes(content) if output else sys.stdout.buffer.write(content)
