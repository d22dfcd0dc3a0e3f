"""One self-contained page, with no script and nothing to fetch."""

import re

import jinja2
from markupsafe import Markup, escape

from ...checks import wording
from .. import diagnostic, gpu_table, summary
from ..run import Run
from ..text import log_text, printable
from . import plots


def _prose(text: str) -> Markup:
    """What stands in backticks is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def render(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("devcheck.report.formats", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(prose=_prose, ranks=wording.ranks, log=log_text, location=diagnostic.location)
    return environment.get_template("page.html").render(run=run, summary=summary, gpu_table=gpu_table, plots=plots)
