"""Finds where a loader's time goes. docs/causes.md has the method.

`sampler` runs a thread in each process, `inspector` gathers an epoch's notes from all of them, and
`hotspots` turns the sampled stacks into seconds for each function.
"""
