"""Send JSON to one server, and turn whatever goes wrong into a message."""

import os
import re
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from curlora.data.deployed_names import KEY_VARIABLE
from curlora.errors import InputError

MOST_AT_ONCE = 16
"""The most requests that are ever sent to a server at the same time."""
_TIMEOUT_VARIABLE = "CURLORA_SERVER_TIMEOUT"
_CONNECT_SECONDS = 10
_SHOWN_LENGTH = 300
_BUSY = (429, 502, 503, 504)
_RETRY = Retry(
    total=5,
    connect=1,
    read=1,
    backoff_factor=0.5,  # 15 seconds in all
    status_forcelist=_BUSY,
    allowed_methods=None,  # no request changes anything on the server, so POST is safe too
    retry_after_max=60,
    raise_on_status=False,
)


class RefusedError(InputError):
    """The server is up, and answered one request with an error. Others may still succeed.

    Args:
        url: What was asked.
        reason: The status, and the server's own words.
    """

    def __init__(self, url: str, reason: str) -> None:
        super().__init__(f"{url}: answered with {reason}.")
        self.reason = reason

    @property
    def is_about_length(self) -> bool:
        """Whether the server says that the prompt is too long for it."""
        return bool(re.search("context|too long|too large|max.*len", self.reason, re.IGNORECASE))

    @property
    def is_about_template(self) -> bool:
        """Whether the server says that it cannot render such a chat."""
        return bool(re.search("template|jinja|role|tool|support", self.reason, re.IGNORECASE))


class Connection:
    """A pool of connections to one server. The key is sent to that server and to nothing else.

    Args:
        url: The URL under which the server has `/models` and `/chat/completions`.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.root = url.removesuffix("/v1")
        """The URL under which a server has the endpoints of its own."""
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE}: has a character that no key has. Copy it again.")
        seconds = os.environ.get(_TIMEOUT_VARIABLE) or "300"
        if not (seconds.isdecimal() and int(seconds)):
            raise InputError(f"{_TIMEOUT_VARIABLE}: must be a whole number of seconds, above 0.")
        self._seconds = int(seconds)
        self._session = requests.Session()
        # A proxy would read a plain request, key and all. It only tunnels an encrypted one.
        self._session.trust_env = url.startswith("https")
        self._session.auth = self._with_key
        self._session.mount(self.root, HTTPAdapter(max_retries=_RETRY, pool_maxsize=MOST_AT_ONCE))

    def ask(self, url: str, body: Any = None) -> Any:
        """POST `body` or, without one, GET. Return the JSON object that the server answers with.

        Raises:
            RefusedError: The server answered this request with an error, or not with JSON.
            InputError: The server cannot be used at all.
        """
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                timeout=(_CONNECT_SECONDS, self._seconds),
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise InputError(f"{self.url}: {self._unreachable(error)}") from None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.status_code == 200 and isinstance(answer, dict) and not answer.get("error"):
            return answer
        reason = f"HTTP {response.status_code} ({self._said(answer)})"
        if response.is_redirect:
            raise InputError(
                f"{self.url}: redirects to another URL, which is not followed. If you trust that "
                "one, give it."
            )
        if response.status_code in (401, 403):
            advice = "Check the key in" if self._key else "Put the server's key in"
            raise InputError(f"{self.url}: answered with {reason}. {advice} {KEY_VARIABLE}.")
        if response.status_code in _BUSY:
            raise InputError(
                f"{self.url}: is still loading, or is too busy. It answered {_RETRY.total} retries "
                f"with {reason}. Run the command again once it is ready."
            )
        raise RefusedError(url, reason)

    def try_own(self, path: str, body: Any = None) -> Any:
        """Ask an endpoint that only some servers have, and return {} if that fails in any way."""
        try:
            return self.ask(self.root + path, body)
        except InputError:
            return {}

    def close(self) -> None:
        """Close the connections. They are opened again if the server is asked again."""
        self._session.close()

    def _with_key(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _said(self, answer: Any) -> str:
        """Return the message in a server's error, without the key, which it may repeat."""
        if not isinstance(answer, dict):
            return "not a JSON object"
        error = answer.get("error") or answer
        text = str(error.get("message", error) if isinstance(error, dict) else error)
        if self._key:
            text = text.replace(self._key, "[key]")
        return " ".join(text.split())[:_SHOWN_LENGTH]

    def _unreachable(self, error: requests.RequestException) -> str:
        """Return why no answer came, and what to do about it."""
        if isinstance(error, requests.exceptions.SSLError):
            return (
                "no secure connection could be made. Check that it speaks https and, if its "
                "certificate is your own, name that file in REQUESTS_CA_BUNDLE."
            )
        if "Read timed out" in str(error):  # after a retry, requests calls it a ConnectionError
            return (
                f"did not answer a request within {self._seconds:,} seconds. If it is that slow, "
                f"set {_TIMEOUT_VARIABLE} to more."
            )
        return "does not answer. Check that the server is running, and its address and port."
