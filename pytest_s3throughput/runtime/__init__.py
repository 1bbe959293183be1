"""Threads, progress lines, temporary folders and the machine's limits, for every layer."""

POLL_SECONDS = 0.1
"""The pause of an untimed wait for another process, which a person does not notice."""
