"""Terminal, HTML and table output."""
