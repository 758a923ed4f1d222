"""The run folder: its records and files, and reusing it for a changed experiment."""
