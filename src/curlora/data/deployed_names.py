"""Tell from its name that a model is a GGUF file or a server, and check a server's URL."""

from os import PathLike, fspath
from pathlib import Path
from urllib.parse import urlsplit

from curlora.errors import InputError

KEY_VARIABLE = "CURLORA_API_KEY"
"""The environment variable with a server's key. OPENAI_API_KEY is not read, since that key is
OpenAI's and must not reach whichever server is being checked."""


def is_url(model: object) -> bool:
    """Return whether a model was given as the URL of a server."""
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def is_gguf(model: object) -> bool:
    """Return whether a model was given as the path of a GGUF file, which need not exist."""
    if not isinstance(model, str | PathLike) or is_url(model):
        return False
    path = Path(fspath(model)).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def api_url(given: str) -> str:
    """Return the URL under which a server has `/models`. A bare address gets the usual `/v1`.

    Raises:
        InputError: The URL is malformed or may hold a secret. The message never repeats it.
    """
    try:
        parts = urlsplit(given)
        parts.port  # noqa: B018 - raises unless it is a number
    except ValueError:
        parts = urlsplit("")
    if "@" in given or "?" in given or "#" in given:
        raise InputError(
            "The server's URL has a user name, a password or a query, which would be stored with "
            f"the results. Give it without those, and put the key in {KEY_VARIABLE}."
        )
    if not parts.hostname:
        raise InputError("The server's URL is malformed. Write it as http://127.0.0.1:8080/v1.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
