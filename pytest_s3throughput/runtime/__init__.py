"""Threads, progress lines and temporary folders, for every layer. Standard library only."""
