"""Measures saving a state and loading it again, and resuming a loader in mid-epoch."""
