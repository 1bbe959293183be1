"""Decides whether a result passes: thresholds, and comparisons with a baseline."""
