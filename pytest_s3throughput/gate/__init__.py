"""The gate decides whether a result passes: thresholds, and comparisons with a baseline."""
