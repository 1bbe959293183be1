"""Measures the DataLoaders of an unchanged script, for `s3throughput run`.

The command and the script's processes meet in a temporary folder. In those, `hooks` and `observer`
record epochs, and `stopping` ends them. In the command, `supervisor` and `results` do the rest.
"""
