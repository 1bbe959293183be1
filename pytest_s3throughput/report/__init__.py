"""Reports of results for the terminal, Markdown and HTML. Nothing here decides an outcome."""
