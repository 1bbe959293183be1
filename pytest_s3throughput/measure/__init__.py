"""Timing a pipeline, and watching what it uses."""
