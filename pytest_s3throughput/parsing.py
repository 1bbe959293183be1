"""The parsers have moved to options.py. This module goes when its last importers follow."""

from .options import parse_file, parse_source

__all__ = ["parse_file", "parse_source"]
