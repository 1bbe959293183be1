"""Looks inside a loader, with no change to its code: requests, workers, orders and generators."""
