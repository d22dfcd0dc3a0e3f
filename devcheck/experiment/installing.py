"""Turns a freshly imported torch into one side of the experiment."""

from __future__ import annotations

from . import draws, evaluation, exchange, inputs, loaders, neutralising, one_process, steps, weights


def install() -> None:
    for part in (neutralising, draws, loaders, weights, inputs, steps, evaluation):
        part.install()
    if exchange.IS_BASELINE:
        one_process.install()
