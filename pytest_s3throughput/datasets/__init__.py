"""Finds, indexes, writes and caches datasets.

A user's folder or prefix is a `source`. `selection` decides which of its objects are data, and the
`formats` list their samples in an `index`. `layout` writes synthetic or repacked datasets, and
`cache` finds those again in later runs.
"""
