"""Results for people and programs: the terminal, JSON, Markdown and HTML."""
