"""The built-in DataLoader, which is the yardstick for a team's own.

`loader` decides who reads what and audits each epoch. In each worker, `reader` fetches and checks
the samples, and `batches` decodes them. `workers` starts and ends the worker processes.
"""
