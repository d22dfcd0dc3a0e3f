"""What devcheck says while it works, and at the end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from ..checks import wording
from ..checks.findings import Finding
from ..checks.outcome import Outcome
from ..checks.results.verdict import Comparison
from ..model.gpus import Survey
from . import diagnostic, gpu_table, summary
from .run import ScenarioResult
from .text import one_line, printable

STATUS_COLOURS = {"reproduced": "green", "not-affected": "cyan", "skipped": "yellow", "failed": "bold red"}
ABOUT_GPUS = ("stray-context", "duplicate-device")


class Terminal:
    def __init__(self, stderr: bool = True) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)

    def _print(self, renderable: Any = "") -> None:
        with contextlib.suppress(OSError, SystemExit):  # a closed or full stream must not end the supervision
            self.console.print(renderable)

    def say(self, message: str, style: str = "") -> None:
        self._print(Text.assemble(("devcheck: ", "bold"), (one_line(message), style)))

    def found(self, finding: Finding) -> None:
        self._print(Text("\n") + diagnostic.render(finding))

    def withdrawn(self, finding: Finding) -> None:
        self.say(f"withdrawn, as it no longer holds: [{finding.code}] {finding.summary}")

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        """A spinner on a terminal, and a plain line for each step elsewhere."""
        if not self.console.is_terminal:
            yield self.say
            return
        with self.console.status("") as status:
            yield lambda step: status.update(Text(one_line(step)))

    def conclude(self, outcome: Outcome, saved: str, attached: bool = False) -> None:
        for notice in outcome.notices:
            self.say(notice)
        is_about_gpus = attached or any(finding.code in ABOUT_GPUS for finding in outcome.findings)
        if is_about_gpus and gpu_table.tells_anything(outcome.gpus):
            self._grid(gpu_table.rows(outcome.gpus))
        self._grid(summary.state_rows(outcome))
        for unknown in outcome.gpus.unknowns:
            self.say(unknown)
        for gap in outcome.gaps:
            self.say(gap, "bold yellow")
        if outcome.stacks:
            self.say("where the ranks were, up to a second before the signal:")
            self._print(Text("\n").join(map(diagnostic.render_site, outcome.stacks)))
        if outcome.findings and not outcome.stopped and not attached:  # the job's own output may have buried it
            self._print(Text.assemble(("devcheck: ", "bold"), diagnostic.render(outcome.findings[0])))
        coverage = summary.coverage(outcome) if outcome.ranks or not attached else ""  # a log may name no rank
        self.say("; ".join(filter(None, [summary.ending(outcome), coverage, saved and f"saved in {saved}"])))

    def conclude_comparison(self, outcome: Outcome, comparison: Comparison, saved: str) -> None:
        for notice in outcome.notices:
            self.say(notice)
        for finding in outcome.findings[:1]:
            self.found(finding)
        for gap in outcome.gaps:
            self.say(gap, "bold yellow")
        self.say(f"{summary.compared(comparison)}; saved in {saved}")

    def scenario(self, result: ScenarioResult) -> None:
        self._print(Text.assemble((one_line(result.name), "bold"), f": {one_line(result.summary)}"))
        if ran := result.buggy or result.fixed:
            self._print(f"  {wording.count(result.ranks, 'rank')}{gpu_table.USED[ran.gpus.kind] or ', on the CPU'}")
        for name, outcome in summary.paths(result):
            for finding in outcome.findings:
                self._print(Text(f"\nthe {name} path:\n") + diagnostic.render(finding))
        if result.diff:
            self._print("\nthe fix:")
            for line in printable(result.diff).splitlines():
                self._print(Text(f"  {line}", {"+": "green", "-": "red", "@": "cyan"}.get(line[:1], "")))
        self._print()
        for label, value in summary.comparison(result):
            self._print(Text(f"  {label:<16}{one_line(value)}"))
        reason = f": {one_line(result.reason)}" if result.reason else ""
        self._print(Text.assemble("  ", (result.status, STATUS_COLOURS[result.status]), reason, "\n"))

    def _grid(self, rows: list[list[str]]) -> None:
        widths = [max(len(one_line(cell)) for cell in column) + 2 for column in zip(*rows, strict=True)]
        for at, row in enumerate(rows if len(rows) > 1 else []):
            cells = [
                (one_line(cell).ljust(width), STATUS_COLOURS.get(cell, ""))
                for cell, width in zip(row, widths, strict=True)
            ]
            line = Text.assemble(*cells, style="" if at else "bold")
            line.rstrip()
            self._print(line)

    def survey(self, survey: Survey, outcome: Outcome, versions: dict[str, str]) -> None:
        self._print(", ".join(f"{name} {version}" for name, version in {**versions, **outcome.versions}.items()))
        if survey.driver is None and not survey.unknowns:
            self._print("no NVIDIA driver, so no GPUs; `devcheck watch --virtual-gpus N` runs GPU scripts without one")
        elif survey.driver:
            self._print(f"NVIDIA driver {one_line(survey.driver)}, {wording.count(len(survey.gpus), 'GPU')}")
        for line in gpu_table.survey_lines(survey):
            self._print(one_line(line))
        for finding in outcome.findings:
            self.found(finding)
        for unknown in survey.unknowns:
            self._print(Text(one_line(unknown), "yellow"))
        if survey.gpus and not outcome.findings and not survey.unknowns:
            self._print("no rank is on a GPU that is not its own")

    def table(self, results: list[ScenarioResult]) -> None:
        self._grid(summary.scenario_rows(results))
