"""Keeps secrets, names and addresses out of a report."""
