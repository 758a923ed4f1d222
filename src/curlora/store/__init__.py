"""The run folder: typed records, atomic writes, the lock and the format version."""
