"""`CUDA_VISIBLE_DEVICES`, read as the driver reads it."""

from __future__ import annotations

import re


def select_visible(setting: str, uuids: dict[int, str]) -> list[int]:
    """The numbers of the GPUs, in order. The list ends at the first entry that names none, and a repeat empties it."""
    chosen: list[int] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith("GPU-"):
            matches = [number for number, uuid in uuids.items() if uuid.startswith(entry)]
        else:
            digits = re.match(r"\+?\d+", entry)
            matches = [int(digits[0])] if digits and int(digits[0]) in uuids else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen
