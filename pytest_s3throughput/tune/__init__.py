"""Searches for better settings, of the built-in loader or of a user's own."""
