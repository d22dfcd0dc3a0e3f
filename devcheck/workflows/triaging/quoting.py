"""The lines of the input that a finding rests on."""

import re
from collections.abc import Iterable

from ...model.remains import Quote

MOST_QUOTES, MOST_COLUMNS = 3, 240
_HEAD = re.compile(r"^\s*\d+: |\[[EWF][\d :.]* ?\w+\.cpp:\d+\] ")


def quoted(quotes: Iterable[Quote]) -> list[str]:
    notes = []
    for file, line, text in list(dict.fromkeys(quotes))[:MOST_QUOTES]:
        said = _HEAD.sub("", text).strip()
        notes.append(f"{file}{f':{line}' if line else ''}: {said[:MOST_COLUMNS]}{'…' * (len(said) > MOST_COLUMNS)}")
    return notes
