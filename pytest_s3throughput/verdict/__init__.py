"""Pure functions of results: thresholds, comparisons and diagnosis."""
