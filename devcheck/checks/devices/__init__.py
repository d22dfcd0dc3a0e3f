"""Tensors and contexts on the wrong device."""
