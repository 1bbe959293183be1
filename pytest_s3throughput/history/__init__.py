"""Saved runs, and the baselines among them."""
