"""Standard streams that are closed, full, or no longer read."""

import contextlib
import io
import os
import sys


def prepare() -> None:
    """Afterwards a stdout that cannot be written always fails by `finish`, even where a library hides the error."""
    if sys.stderr is None:
        sys.stderr = io.TextIOWrapper(io.FileIO(os.devnull, "w"), "utf-8", "backslashreplace")
    if sys.stdout is None:
        # Writing to this fails as it does to a closed descriptor. A watched job does not inherit it.
        _buffer_stdout(os.open(os.devnull, os.O_RDONLY), "utf-8")
    else:
        _buffer_stdout(sys.stdout.fileno(), sys.stdout.encoding)  # PYTHONUNBUFFERED would drop what it cannot write


def _buffer_stdout(descriptor: int, encoding: str) -> None:
    raw = io.FileIO(descriptor, "w", closefd=False)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=raw.isatty())


def finish() -> None:
    """Raises here what Python would otherwise print as an ignored exception while it exits."""
    try:
        sys.stdout.flush()
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()
        raise OSError(error.errno, f"cannot write to stdout: {error.strerror}") from None
