"""`devcheck explain`: one code's explanation, or a line for each code."""

from ..checks import explanations


def explain(code: str | None) -> None:
    if code is None:
        width = max(map(len, explanations.files()))
        for each in explanations.files():
            print(f"{each:<{width}}  {explanations.gist(each)}")
        return
    from rich.console import Console
    from rich.markdown import Markdown

    text, console = explanations.explanation(code), Console()
    console.print(Markdown(text)) if console.is_terminal else print(text.rstrip())
