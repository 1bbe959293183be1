"""The built-in DataLoaders."""
