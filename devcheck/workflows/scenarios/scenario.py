"""A scenario: a folder with `buggy.py`, `fixed.py` and `scenario.toml`."""

import difflib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from ...checks import explanations
from ...errors import DevcheckError

MOST_RANKS = 8
WRONG_RESULT = "wrong-result"


class Original(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """How `original.py` fails on the release that the bug was reported for."""

    buggy: Annotated[list[str], msgspec.Meta(min_length=1)]  # requirements
    fixed: list[str] = []
    needs: list[str] = []  # beside either
    error: str = ""  # part of the reported error's text
    finding: str = ""  # where it is not the scenario's
    needs_gpus: bool | None = None


class Settings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    summary: Annotated[str, msgspec.Meta(min_length=1)]
    finding: str
    parallel: Literal["ddp", "dp"] = "ddp"  # a process for each rank, or one process with a GPU for each
    needs_gpus: bool = False
    spare_gpus: Annotated[int, msgspec.Meta(ge=0, le=MOST_RANKS)] = 0  # beyond one for each rank
    min_ranks: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)] = 2
    tolerance: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    deadline: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 120
    original: Original | None = None


class Scenario(NamedTuple):
    folder: Path
    settings: Settings

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_built_in(self) -> bool:
        return self.folder.parent == _built_in_folder()

    def script(self, path: str) -> Path | None:
        script = self.folder / f"{path}.py"
        return script if script.is_file() else None


def _built_in_folder() -> Path:
    return Path(str(files("devcheck.scenarios")))


def built_in() -> list[Scenario]:
    return [load(path.parent) for path in sorted(_built_in_folder().glob("*/scenario.toml"))]


def find(name: str) -> Scenario:
    known = {scenario.name: scenario for scenario in built_in()}
    if name in known:
        return known[name]
    if Path(name).is_dir():
        return load(Path(name).resolve())
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]}?" if nearest else "`devcheck list` shows them"
    raise DevcheckError(f"no scenario or folder is named {name}: {hint}")


def load(folder: Path) -> Scenario:
    file = folder / "scenario.toml"
    try:
        settings = msgspec.toml.decode(file.read_text("utf-8-sig"), type=Settings)
    except OSError as error:
        raise DevcheckError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DevcheckError(f"{file} is not UTF-8, as TOML must be: save it as UTF-8") from None
    except msgspec.MsgspecError as error:
        raise DevcheckError(f"{file}: {str(error).replace('`$.', '`')}") from None
    if settings.finding not in (*explanations.files(), WRONG_RESULT):
        codes = ", ".join([*explanations.files(), WRONG_RESULT])
        raise DevcheckError(f"{file}: `finding` is {settings.finding!r}, which is none of {codes}")
    scenario = Scenario(folder, settings)
    if scenario.script("buggy") is None:
        raise DevcheckError(f"{folder} has no buggy.py")
    return scenario
