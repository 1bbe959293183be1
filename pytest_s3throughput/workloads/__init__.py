"""The work that is measured: reading, with its datasets, loaders and trainers."""
