"""Runs inside the watched processes and writes their records. Standard library and torch only."""
