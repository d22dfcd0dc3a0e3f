"""Starts, watches and ends process trees, and keeps the run folder."""
