"""The user's lines that made layers and splits of data, which is often before there is a process group."""

STAGE = "torch"
