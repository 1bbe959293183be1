"""Passes over any loader: recorded, audited and summed up. Imports no heavy library."""
