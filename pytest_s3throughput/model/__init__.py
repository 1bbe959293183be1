"""Results, the table of metrics, units and errors. Standard library only."""
