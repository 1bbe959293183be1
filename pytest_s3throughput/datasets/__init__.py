"""Making, finding and indexing datasets."""
