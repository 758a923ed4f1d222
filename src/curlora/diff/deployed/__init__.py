"""Compare a GGUF file or a server with the model that it should equal, and name what differs."""
