"""Virtual GPUs, inside the watched processes. Standard library and torch only.

Tensors stay real CPU tensors whose storage is tagged with a device. A torch function mode shows that device to
Python and holds each call to CUDA's rules. Beneath the mode, and in C++, everything is on the CPU.
"""
