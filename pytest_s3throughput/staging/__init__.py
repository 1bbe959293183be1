"""Puts a test's dataset on its backend, and keeps what outlives one test."""
