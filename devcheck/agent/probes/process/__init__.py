"""How a process starts and ends, and what it learns of its children."""

STAGE = "start"
