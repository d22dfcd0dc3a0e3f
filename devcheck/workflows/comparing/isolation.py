"""Runs a command with a layer in memory over every file system, so that all it writes vanishes with it.

python -I isolation.py EMPTY_FOLDER FOLDER_TO_KEEP... -- COMMAND...
"""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import sys
from pathlib import Path

REFUSED = 125  # the exit status
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # which a user may not lift; `mount` has the same bits
_NO_FILES = ("/proc", "/sys", "/dev", "/run")
_FILES_BELOW_THOSE = ("/dev/shm", "/run/media")

_libc = ctypes.CDLL(None, use_errno=True)
_numbers = itertools.count()


def _checked(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = [os.fsencode(each) if each else None for each in (source, target, kind, options)]
    _checked(_libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]), target)


def _held(path: str) -> str:
    """A name for it that later mounts cannot hide, and that needs no escaping."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _new_folder(memory: str) -> str:
    os.mkdir(path := f"{memory}/{next(_numbers)}")
    return path


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _checked(_libc.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)), "a namespace")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if user else ():
        Path("/proc/self", name).write_text(text)
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)


def _mount_points() -> list[str]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines())
    return [re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), each) for each in fields]


def _cover(path: str, mounts: list[str], memory: str) -> None:
    """A layer would hide what is mounted below it. There, and where the kernel refuses one, files are read-only."""
    if path in _NO_FILES or os.path.islink(path) or not os.path.exists(path):
        return
    if not any(each != path and each.startswith(path.rstrip("/") + "/") for each in mounts):
        upper, work = (_new_folder(memory) for _ in range(2))
        with contextlib.suppress(OSError):
            os.chmod(upper, os.stat(path).st_mode & 0o7777 | 0o700)
            options = f"lowerdir={_held(path)},upperdir={upper},workdir={work}" + ",userxattr" * bool(os.geteuid())
            _mount("overlay", path, "overlay", options=options)
            return
    else:
        for name in os.listdir(path) if os.access(path, os.R_OK) else ():
            _cover(os.path.join(path, name), mounts, memory)
    if path != "/" and os.access(path, os.W_OK):
        _mount(path, path, flags=_BIND | _RECURSIVE)
        _mount("", path, flags=_BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _KEPT_FLAGS)


def isolate(empty: str, kept: list[str]) -> None:
    working_folder = os.getcwd()
    _enter_namespace()
    mounts, sources = _mount_points(), list(map(_held, kept))
    _mount("tmpfs", empty, "tmpfs")
    memory = _held(empty)
    for path in ("/", *_FILES_BELOW_THOSE):
        _cover(path, mounts, memory)
    for source, path in zip(sources, kept, strict=True):
        _mount(source, path, flags=_BIND)
    os.chdir(working_folder)


if __name__ == "__main__":
    (empty, *kept), command = sys.argv[1 : sys.argv.index("--")], sys.argv[sys.argv.index("--") + 1 :]
    try:
        isolate(empty, kept)
    except OSError as error:
        print(f"{error.filename}: {error.strerror}", file=sys.stderr)
        sys.exit(REFUSED)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
