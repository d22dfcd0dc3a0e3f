"""Which GPUs a process uses, and which tensor an error about devices is about."""

STAGE = "torch"
