"""Threads and progress lines, for every layer. Standard library only."""
