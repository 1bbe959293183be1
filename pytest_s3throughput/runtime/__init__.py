"""Threads, progress lines, temporary folders and the machine's limits, for every layer."""
