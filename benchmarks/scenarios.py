"""`devcheck run --all`, beside a torchrun for each of its 32 paths; and the reports on that run."""

from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread, torchrun

PATHS = 32


def main() -> None:
    times = interleaved(
        2,
        ours=lambda: seconds(lambda: output("devcheck", "run", "--all")),
        theirs=lambda: PATHS * seconds(lambda: output(*torchrun(2), PROGRAMS / "minimal_fit.py")),
    )
    faster = spread(ratios(times["theirs"], times["ours"]))
    show("`devcheck run --all`", spread(times["ours"], " s"), f"{faster} times faster than {PATHS} torchruns")
    show(
        "`devcheck report` of that run, as HTML",
        spread([seconds(lambda: output("devcheck", "report", "-o", "r.html")) for _ in range(3)], " s"),
    )
