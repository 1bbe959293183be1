"""Puts the parts together for one test, with no knowledge of pytest."""
