"""Crashes, timeouts and broken connections."""
