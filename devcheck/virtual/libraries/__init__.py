"""Kernels that other libraries have only for CUDA, run on the CPU or refused by name."""
