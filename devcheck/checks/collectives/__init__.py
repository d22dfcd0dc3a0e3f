"""Ranks that disagree on a collective, skip one, or wait for each other."""
