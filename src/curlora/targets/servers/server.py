"""What any OpenAI-compatible server can be asked. `kinds` adds what the common ones offer too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from curlora.chat.dialogue import Request
from curlora.store.diff_records import Deployment
from curlora.targets.servers.completions import Completion
from curlora.targets.servers.connection import Connection


class Rendering(NamedTuple):
    """As much as can be seen of the prompt that a deployed model reads.

    Args:
        text: The text that its chat template gave.
        tokens: The token ids of that text.
        length: How many tokens the model read.
    """

    text: str | None = None
    tokens: list[int] | None = None
    length: int | None = None


@dataclass
class Server:
    """One model on a server of which only OpenAI's API is known.

    Args:
        connection: The connection to the server.
        listing: The model's entry in `/models`.
    """

    connection: Connection
    listing: Mapping[str, Any]

    runtime = "server"
    top_k = 10  # MLX-LM lists at most 11

    @property
    def model(self) -> str:
        """The model's name on the server."""
        return str(self.listing["id"])

    @property
    def at_once(self) -> int:
        """How many requests to send at the same time."""
        return 8

    def describe(self) -> Deployment:
        """Return what the server says of its model."""
        return Deployment(runtime=self.runtime)

    def default_sampling(self) -> dict[str, float] | None:
        """Return what a request without settings gets, by Transformers' names. None if unknown."""
        return None

    def render(self, request: Request, template_arguments: Mapping[str, Any]) -> Rendering:
        """Return the text or the tokens that the server makes of a request, if it shows them."""
        return Rendering()

    def complete(
        self,
        request: Request,
        max_tokens: int,
        stop: Sequence[str],
        template_arguments: Mapping[str, Any],
        top_k: int = 0,
    ) -> Completion:
        """Return the greedy reply to one request.

        Args:
            request: A chat, or a plain text to continue.
            max_tokens: The most tokens that the reply may have.
            stop: The reply also ends at any of these strings.
            template_arguments: For the chat template, such as `enable_thinking`.
            top_k: How many of the likeliest tokens to list at each position.
        Raises:
            RefusedError: The server gave no reply.
        """
        body = {"max_tokens": max_tokens, "stream": False, **self._greedy_settings()}
        if stop:
            body["stop"] = list(stop)
        if request.messages:
            url = f"{self.connection.url}/chat/completions"
            body |= self._chat(request, template_arguments)
            logprobs = {"logprobs": True, "top_logprobs": top_k}
        else:
            url = f"{self.connection.url}/completions"
            body |= {"model": self.model, "prompt": request.text}
            logprobs = {"logprobs": top_k}
        answer = self.connection.ask(url, body | logprobs if top_k else body)
        return Completion.of(answer, url)

    def _greedy_settings(self) -> dict[str, Any]:
        """Return each sampling setting that the server takes, since its defaults are its own."""
        return {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}

    def _chat(self, request: Request, template_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of a request's body that decides how its chat is rendered."""
        body: dict[str, Any] = {"model": self.model, "messages": request.messages}
        if request.tools:
            body["tools"] = request.tools
        if template_arguments:
            body["chat_template_kwargs"] = template_arguments
        return body
