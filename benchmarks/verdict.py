"""From the moment a hang is provable until devcheck has exited; and the start-up of the command line."""

import time

from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread, torchrun


def delay(ranks: int) -> float:
    entered = output("devcheck", "watch", "--", *torchrun(ranks), PROGRAMS / "hang.py", expect=1)
    return time.time() - max(map(float, entered.split()))


def main() -> None:
    for ranks in (2, 8):
        show(f"hang to exit, {ranks} ranks", spread([delay(ranks) for _ in range(5)], " s"), "gloo's timeout: 1,800 s")
    times = interleaved(
        7,
        torch=lambda: seconds(lambda: output("python", "-c", "import torch")),
        list=lambda: seconds(lambda: output("devcheck", "list")),
        help=lambda: seconds(lambda: output("devcheck", "--help")),
    )
    for name, word in (("list", "list"), ("help", "--help")):
        share = spread(ratios(times[name], times["torch"]))
        show(f"`devcheck {word}`", spread(times[name], " s"), f"{share} of `import torch`")
