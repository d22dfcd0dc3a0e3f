"""Pure functions from records to findings. No torch, no I/O."""
