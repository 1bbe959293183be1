"""Where a loader's time goes. docs/causes.md has the method.

sampler (a thread in each process) -> samples (seconds for each stack) -> hotspots
"""
