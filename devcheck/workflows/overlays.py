"""Releases of packages, installed by uv into the user's cache and put in front of an unchanged environment."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from packaging.version import Version
from uv import find_uv_bin

from ..errors import DevcheckError

_UNREACHABLE = ("failed to fetch", "error sending request", "network connectivity is disabled", "network was disabled")


class NotInstallable(DevcheckError):
    pass


class Overlays:
    def __init__(self, python: str, say: Callable[[str], None]) -> None:
        self._python, self._say = python, say
        asking = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
        self._abi = subprocess.run([python, "-c", asking], capture_output=True, text=True).stdout.strip()

    def _uv(self, *arguments: str, requirement: str = "") -> str:
        options = ["--no-deps", "--quiet", "--color", "never", "--python", self._python]
        command = [find_uv_bin(), "pip", arguments[0], *options, *arguments[1:]]
        done = subprocess.run(command, input=requirement, capture_output=True, text=True)
        said = " ".join(done.stderr.translate(dict.fromkeys(map(ord, "×╰├─▶│"))).split())
        if done.returncode and any(words in said.lower() for words in _UNREACHABLE):
            raise DevcheckError(
                f"cannot reach the package index; check the network and uv's index settings: {said[:300]}"
            )
        if done.returncode:
            raise NotInstallable(said[:300])
        return done.stdout

    def releases(self, package: str, oldest: Version, newest: Version) -> list[Version]:
        """uv has no listing, but it finds the newest release below any bound, by the user's own index settings."""
        found: list[Version] = []
        while not found or found[-1] > oldest:
            wanted = f"{package}>={oldest}," + (f"<{found[-1]}" if found else f"<={newest}")
            try:
                pinned = self._uv("compile", "-", "--no-header", "--no-annotate", requirement=wanted)
            except NotInstallable:
                break
            found.append(Version(pinned.split("==")[1].split()[0]))
        return found[::-1]

    def install(self, requirement: str) -> Path:
        """A folder to put on PYTHONPATH. It gets its name only when it is complete."""
        key = hashlib.sha256(f"{requirement} {self._abi}".encode()).hexdigest()[:12]
        cache = platformdirs.user_cache_path("devcheck", ensure_exists=True)
        overlay = cache / f"{''.join(each if each.isalnum() or each in '.-' else '-' for each in requirement)}-{key}"
        if not overlay.is_dir():
            self._say(f"downloading {requirement} into {cache}")
            draft = tempfile.mkdtemp(prefix="incomplete-", dir=cache)
            try:
                self._uv("install", "--target", draft, "--", requirement)
                if not overlay.is_dir():  # another devcheck may have been quicker
                    os.rename(draft, overlay)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return overlay

    def import_error(self, overlay: Path) -> str:
        modules = [path.stem for path in overlay.iterdir() if (path / "__init__.py").exists() or path.suffix == ".py"]
        modules = [name for name in modules if name.isidentifier() and name not in ("tests", "benchmarks", "examples")]
        main = max(
            modules, key=lambda name: overlay.name.replace("-", "_").lower().startswith(name.lower()), default="sys"
        )
        command = [self._python, "-c", f"import {main}"]
        done = subprocess.run(command, capture_output=True, text=True, env=in_front([overlay]), cwd=overlay)
        return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}" if done.returncode else ""


def in_front(overlays: list[Path]) -> dict[str, str]:
    path = filter(None, [*map(str, overlays), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
