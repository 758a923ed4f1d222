"""Users' own Python: how it is named, loaded, identified in keys, and blamed for errors."""
