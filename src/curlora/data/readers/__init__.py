"""One module for each kind of table. They return cells as typed, and give them no meaning."""
