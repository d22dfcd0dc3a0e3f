"""From the moment a hang is provable until devcheck has exited; and the start-up of the command line."""

import time
from collections.abc import Callable
from functools import partial

from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread, torchrun


def since_hang(printed: str) -> float:
    return time.time() - max(map(float, printed.split()))


def show_delay(job: str, measure: Callable[[], float]) -> None:
    show(f"hang to exit, {job}", spread([measure() for _ in range(5)], " s"), "gloo's timeout: 1,800 s")


def delay(ranks: int) -> float:
    return since_hang(output("devcheck", "watch", "--", *torchrun(ranks), PROGRAMS / "hang.py", expect=1))


def main() -> None:
    for ranks in (2, 8):
        show_delay(f"{ranks} ranks", partial(delay, ranks))
    times = interleaved(
        7,
        torch=lambda: seconds(lambda: output("python", "-c", "import torch")),
        list=lambda: seconds(lambda: output("devcheck", "list")),
        help=lambda: seconds(lambda: output("devcheck", "--help")),
    )
    for name, word in (("list", "list"), ("help", "--help")):
        share = spread(ratios(times[name], times["torch"]))
        show(f"`devcheck {word}`", spread(times[name], " s"), f"{share} of `import torch`")
