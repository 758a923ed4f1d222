"""The public functions, which join the layers. Each module loads only what it needs."""
