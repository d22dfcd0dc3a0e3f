"""Where a result goes, besides the terminal and the run folder."""

import os
import sys
from pathlib import Path

from ..errors import DevcheckError
from ..report.run import Run
from ..supervisor import folder


def require_writable(file: Path | None, option: str = "--json") -> None:
    """Before the work, so that a long job does not end in this error. An existing file is left as it is."""
    if file is None:
        return
    existed = os.path.lexists(file)
    try:
        if not file.is_fifo():
            file.open("a").close()
    except OSError as error:
        raise DevcheckError(f"cannot write {option} {file}: {error.strerror}") from None
    if not existed:
        file.unlink()


def publish(json_file: Path | None, run: Run) -> None:
    """Write `--json`, and tell GitHub Actions when running under it."""
    under_actions = os.environ.get("GITHUB_ACTIONS") == "true" and run.kind != "probe"
    if not json_file and not under_actions:
        return
    from ..report.formats import github, json_report, markdown

    run = folder.redacted(run)
    if json_file:
        try:
            json_file.write_text(json_report.render(run), "utf-8")
        except OSError as error:
            raise DevcheckError(f"cannot write --json {json_file}: {error.strerror}") from None
    if under_actions:
        within = os.path.relpath(os.getcwd(), os.environ.get("GITHUB_WORKSPACE", "."))
        sys.stderr.write(github.annotations(run, within))
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(summary, "a", encoding="utf-8") as file:
                file.write(markdown.render(run))
