"""Reads the logs and Flight Recorder dumps of a job that has died."""
