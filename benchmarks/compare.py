"""`devcheck compare` beside one watched run of the same steps."""

from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread, torchrun


def main() -> None:
    for name, width, steps in (("0.1 million", 128, 30), ("25 million", 2048, 10)):
        job = ["--virtual-gpus", 2, "--steps", steps, "--", *torchrun(2), PROGRAMS / "regression.py", width]
        times = interleaved(
            3,
            compared=lambda job=job: seconds(lambda: output("devcheck", "compare", *job)),
            watched=lambda job=job: seconds(lambda: output("devcheck", "watch", *job)),
        )
        beside = f"{spread(ratios(times['compared'], times['watched']))} times a watched run"
        show(f"`compare`, {name} parameters, {steps} steps", spread(times["compared"], " s"), beside)
