"""The standard library, and the packages that nearly every job has on its stacks."""

from __future__ import annotations

from ..definition import Framework

FRAMEWORK = Framework(
    packages=("numpy", "devcheck", "_pytest", "pluggy"),
    harmless_threads=(
        "multiprocessing.queues",
        "multiprocessing.resource_sharer",
        "filelock",
        "execnet",
        "pytest_rerunfailures",
    ),
    runners=(
        ("_pytest.main", "Session.perform_collect"),
        ("unittest.runner", "TextTestRunner.run"),
        ("ipykernel.kernelapp", "IPKernelApp.start"),
    ),
    plumbing=(".contextlib.", ".functools.", ".typing_extensions.", ".runpy.", "._devcheck.", ".util"),
)
