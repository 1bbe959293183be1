"""Results as plain data, their stored formats, and the units and errors that they use."""
