"""Pure functions of results: thresholds, comparisons, diagnosis, and pass or fail."""
