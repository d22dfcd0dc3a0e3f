"""Samples of what data-parallel ranks train on and compute."""

STAGE = "world"
