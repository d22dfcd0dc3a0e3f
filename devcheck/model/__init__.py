"""The job as its records show it. No torch, no I/O."""
