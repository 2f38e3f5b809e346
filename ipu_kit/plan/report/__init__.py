"""A plan as a table in the terminal, or as an HTML page."""
