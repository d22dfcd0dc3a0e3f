"""Starts the agent in every Python of a watched command, then runs the `sitecustomize` that this one hides.

Any Python may load this file, so it keeps to syntax that all of them parse.
"""

import os
import sys


def _start_agent(package_folder):
    # type: (str) -> None
    # A private name leaves devcheck's own environment off the path, and `import devcheck` to the user.
    package = type(sys)("_devcheck")
    package.__path__ = [package_folder]
    sys.modules["_devcheck"] = package
    __import__("_devcheck.startup", fromlist=["start"]).start()


def _boot():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 9) and "DEVCHECK_RECORDS" in os.environ and "_devcheck" not in sys.modules:
        _start_agent(os.path.dirname(here))
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = this
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


_boot()
