"""What pytest loads. It imports nothing more until an option or a marker asks for it."""

import os
import sys

import pytest

from ...protocol import environment


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devcheck")
    group.addoption("--virtual-gpus", type=int, metavar="N", help="run on N virtual GPUs, and watch each test")
    group.addoption("--devcheck", action="store_true", help="watch each test, on the hardware that is there")
    group.addoption("--devcheck-strict", action="store_true", help="devcheck's warnings fail a test too")
    parser.addini("virtual_gpus", "as --virtual-gpus", default="0")
    parser.addini("devcheck", "as --devcheck", type="bool")
    parser.addini("devcheck_strict", "as --devcheck-strict", type="bool")
    parser.addini("devcheck_stop_after", "end a standstill that might be undone after so many seconds", default="inf")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any `conftest.py` can import torch."""
    options, ini = early_config.known_args_namespace, early_config.getini
    try:
        gpus = int(ini("virtual_gpus")) if options.virtual_gpus is None else options.virtual_gpus
        stop_after_s = float(ini("devcheck_stop_after"))
    except ValueError as error:
        raise pytest.UsageError(f"`virtual_gpus` and `devcheck_stop_after` take numbers: {error}") from None
    if not 0 <= gpus <= environment.MOST_VIRTUAL_GPUS:
        raise pytest.UsageError(f"--virtual-gpus takes a number up to {environment.MOST_VIRTUAL_GPUS}")
    is_strict = options.devcheck_strict or ini("devcheck_strict")
    is_asked = (gpus or options.devcheck or ini("devcheck") or is_strict) and not (options.help or options.version)
    if os.environ.get(environment.RUNNER) and environment.rank_in(os.environ) is not None:
        from .rerun import Rerun

        early_config.pluginmanager.register(Rerun())
    elif is_asked and environment.RECORDS not in os.environ:  # or another devcheck is watching already
        from . import watching

        if sys.platform != "linux":
            raise pytest.UsageError("devcheck needs Linux")
        watching.install(early_config, gpus, stop_after_s, is_strict)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(n): run the test's body on n ranks, each in the default process group")
    config.addinivalue_line("markers", "devcheck(ignore=codes, expect=code): findings that this test may or must have")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if marker := pyfuncitem.get_closest_marker("ranks"):
        from . import ranks

        ranks.run(pyfuncitem, marker)
        return True
    return None
