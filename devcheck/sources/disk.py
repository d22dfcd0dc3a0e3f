"""Reading the user's scripts, and the files of a run folder, which may come from a stranger."""

import contextlib
import os
import stat
import tokenize
from pathlib import Path
from typing import BinaryIO

from ..errors import DevcheckError
from ..model.scripts import Scripts

MOST_BYTES = 64 << 20
MOST_SCRIPT_BYTES = 4 << 20


def open_inside(path: Path) -> BinaryIO:
    """A link, a pipe or a device in a run folder is not read."""
    if path.parent.is_symlink() and path.parent.name == "records" or not stat.S_ISREG(path.lstat().st_mode):
        raise DevcheckError(f"{path} is a link or a special file, which a saved run never holds")
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb")


def read_inside(path: Path) -> bytes:
    with open_inside(path) as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise DevcheckError(f"{path} is larger than {MOST_BYTES >> 20} MiB, which a saved run never is")
        return file.read()


def read_scripts(scripts: Scripts) -> None:
    """Each is read when it is first named, so that an edit during a long job does not move its lines."""
    for file in scripts.files - scripts.texts.keys():
        scripts.texts[file] = ""
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if os.path.isfile(file) and os.path.getsize(file) <= MOST_SCRIPT_BYTES:
                with tokenize.open(file) as text:
                    scripts.texts[file] = text.read()
