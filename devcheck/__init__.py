"""Reproduce and diagnose multi-device bugs in PyTorch and Lightning."""
