"""Ranks that are pytest's own command, run again. Lightning starts them so, with the first pytest as rank 0."""

import contextlib
import os
import sys
from collections.abc import Generator
from typing import Any

import psutil
import pytest

from ...protocol import environment
from . import own_agent

ENDING_S, ENDING_AFTER_FAILURE_S = 30, 0.5
_OF_A_LAUNCH = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Rerun:
    """In such a rank: it runs only the test that started it, and writes no report."""

    def __init__(self) -> None:
        self._test = environment.test_in(os.environ)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(numprocesses=0, dist="no", xmlpath=None, basetemp=None, lf=False, no_cov=True)
        config.args = [str(config.rootpath / self._test.partition("::")[0])]
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [each for each in items if each.nodeid == self._test]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo:
            own_agent.record_failure(call.excinfo.value)
        return report


class OwnRank:
    """In the first pytest: it stops being a rank with the test that made it one, so that the next can start others."""

    def __init__(self) -> None:
        self._before: dict[str, str | None] = {}

    def begin(self) -> None:
        self._before = {name: os.environ.get(name) for name in _OF_A_LAUNCH}

    def end(self, has_failed: bool) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        was_launched = self._before.get("LOCAL_RANK") is None and "LOCAL_RANK" in os.environ
        if not was_launched or not distributed or environment.number_in(os.environ, "WORLD_SIZE") in (None, 1):
            return
        peers = list(filter(_is_rank, psutil.Process().children()))
        if distributed.is_initialized() and not has_failed:
            distributed.destroy_process_group()
        _, left = psutil.wait_procs(peers, ENDING_AFTER_FAILURE_S if has_failed else ENDING_S)
        for peer in left:
            peer.terminate()
        if distributed.is_initialized():
            distributed.destroy_process_group()
        # The next test's peers will be new, and making a DTensor's generator is a collective.
        if randomness := sys.modules.get("torch.distributed.tensor._random"):
            vars(randomness).update(_rng_tracker=None)
        for name in _OF_A_LAUNCH:
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in self._before.items() if value is not None})


def _is_rank(child: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return child.environ().get("LOCAL_RANK", "0") != "0"
    return False
