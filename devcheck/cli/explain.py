from typing import Annotated

import typer

from ..errors import DevcheckError


def explain(code: Annotated[str, typer.Argument(metavar="CODE", help="Such as missing-collective.")]) -> None:
    """What a finding means, a failing example and its fix."""
    from rich.console import Console
    from rich.markdown import Markdown

    from ..report.explanations import explanations

    known, console = explanations(), Console()
    if code not in known:
        raise DevcheckError(f"no finding has the code {code}: the codes are {', '.join(known)}")
    console.print(Markdown(known[code])) if console.is_terminal else print(known[code].rstrip())
