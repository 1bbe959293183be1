"""Saving a state to a store, and loading it again."""
