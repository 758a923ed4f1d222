"""Find out which program a server is, and use what llama-server, Ollama and vLLM each offer."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote

from curlora.chat.dialogue import Request
from curlora.errors import InputError, suggest
from curlora.names import format_names
from curlora.store.diff_records import Deployment
from curlora.targets.servers.completions import Completion
from curlora.targets.servers.connection import MOST_AT_ONCE, Connection, RefusedError
from curlora.targets.servers.server import Rendering, Server

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repeat_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "n_predict": "max_new_tokens",
    "num_predict": "max_new_tokens",
}
"""llama-server's and Ollama's names for the sampling settings, each with Transformers'."""


class LlamaServer(Server):
    """llama.cpp's `llama-server`, which shows its settings, its prompt and that prompt's tokens."""

    runtime = "llama-server"
    top_k = 20

    @cached_property
    def _properties(self) -> Any:
        return self.connection.try_own(f"/props?model={quote(self.model)}")

    @property
    def at_once(self) -> int:
        """How many requests to send at the same time, which is one for each of its slots."""
        return min(MOST_AT_ONCE, self._properties.get("total_slots") or super().at_once)

    def describe(self) -> Deployment:
        """Return the server's kind, and the bits that its model has for each weight."""
        found = super().describe()
        meta = self.listing.get("meta") or {}
        if meta.get("size") and meta.get("n_params"):
            bits = 8 * meta["size"] / meta["n_params"]
            found.precision, found.is_quantised = f"{bits:.1f} bits a weight", bits < 15.9
        return found

    def default_sampling(self) -> dict[str, float] | None:
        """Return what a request without settings gets, by Transformers' names. None if unknown."""
        settings = self._properties.get("default_generation_settings", {}).get("params")
        return settings and _by_transformers_names(settings)

    def render(self, request: Request, template_arguments: Mapping[str, Any]) -> Rendering:
        """Return the text that the server makes of a request, and the tokens of that text."""
        text: str | None = request.text
        if request.messages:
            chat = self._chat(request, template_arguments)
            text = self.connection.try_own("/apply-template", chat).get("prompt")
        if text is None:
            return Rendering()
        body = {"model": self.model, "content": text, "add_special": True}
        return Rendering(text, self.connection.try_own("/tokenize", body).get("tokens"))

    def _greedy_settings(self) -> dict[str, Any]:
        off = ("top_k", "min_p", "dry_multiplier", "xtc_probability", "mirostat", "dynatemp_range")
        settings = {"repeat_penalty": 1, "typical_p": 1, **dict.fromkeys(off, 0)}
        return super()._greedy_settings() | settings


class Ollama(Server):
    """Ollama, which shows its settings and the text of its prompt."""

    runtime = "ollama"
    top_k = 20

    @cached_property
    def _shown(self) -> Any:
        return self.connection.try_own("/api/show", {"model": self.model})

    @property
    def at_once(self) -> int:
        """How many requests to send at the same time. By default Ollama answers one by one."""
        return 4

    def describe(self) -> Deployment:
        """Return the server's kind, and how its model is quantised."""
        found = super().describe()
        level = self._shown.get("details", {}).get("quantization_level", "unknown")
        if level != "unknown":
            found.precision, found.is_quantised = level, "Q" in level
        return found

    def default_sampling(self) -> dict[str, float] | None:
        """Return what a request without settings gets from `ollama run` and Ollama's own API."""
        given = re.findall(r"(?m)^(\w+) +(-?[\d.]+)$", self._shown.get("parameters", ""))
        defaults = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
        return _by_transformers_names(defaults | dict(given))

    def render(self, request: Request, template_arguments: Mapping[str, Any]) -> Rendering:
        """Return the text that the server makes of a chat."""
        if not request.messages:
            return Rendering()
        body = self._chat(request, template_arguments) | {"_debug_render_only": True}
        answer = self.connection.try_own("/v1/chat/completions", body | {"max_tokens": 1})
        return Rendering(answer.get("_debug_info", {}).get("rendered_template"))

    def complete(
        self,
        request: Request,
        max_tokens: int,
        stop: Sequence[str],
        template_arguments: Mapping[str, Any],
        top_k: int = 0,
    ) -> Completion:
        """Return the greedy reply to one request. `Server.complete` explains the arguments."""
        if request.messages:
            return super().complete(request, max_tokens, stop, template_arguments, top_k)
        # Its `/v1/completions` would put a plain text in the chat template.
        options = {"num_predict": max_tokens, "stop": list(stop), "repeat_penalty": 1}
        body = {"model": self.model, "prompt": request.text, "raw": True, "stream": False}
        body |= {"logprobs": bool(top_k), "top_logprobs": top_k}
        url = f"{self.connection.root}/api/generate"
        answer = self.connection.ask(url, body | {"options": self._greedy_settings() | options})
        choice = {
            "text": answer.get("response"),
            "finish_reason": answer.get("done_reason"),
            "logprobs": {"content": answer.get("logprobs")},
        }
        usage = {"prompt_tokens": answer.get("prompt_eval_count")}
        return Completion.of({"choices": [choice], "usage": usage}, url)

    def _chat(self, request: Request, template_arguments: Mapping[str, Any]) -> dict[str, Any]:
        body = super()._chat(request, {})
        if "enable_thinking" in template_arguments:
            body["reasoning_effort"] = "medium" if template_arguments["enable_thinking"] else "none"
        return body


class Vllm(Server):
    """vLLM, which shows the tokens of its prompt."""

    runtime = "vllm"
    top_k = 20

    @property
    def at_once(self) -> int:
        """How many requests to send at the same time."""
        return MOST_AT_ONCE

    def render(self, request: Request, template_arguments: Mapping[str, Any]) -> Rendering:
        """Return the tokens that the server makes of a request."""
        body = {"model": self.model, "prompt": request.text}
        if request.messages:
            body = self._chat(request, template_arguments)
        return Rendering(tokens=self.connection.try_own("/tokenize", body).get("tokens"))

    def _greedy_settings(self) -> dict[str, Any]:
        settings = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
        # By their texts, some versions drop the space that starts a SentencePiece token.
        return super()._greedy_settings() | settings | {"return_tokens_as_token_ids": True}


def find_server(url: str, served_model: str | None) -> Server:
    """Connect to a server, choose one of its models, and return it as the kind that it is.

    Args:
        url: The URL under which the server has `/models`.
        served_model: The model's name. It is needed if the server has several.
    """
    connection = Connection(url)
    try:
        listed = {
            str(entry["id"]): entry for entry in connection.ask(f"{url}/models")["data"] or []
        }
    except (RefusedError, LookupError, TypeError) as error:
        reason = f" It answered with {error.reason}." if isinstance(error, RefusedError) else ""
        raise InputError(
            f"{url}: gives no list of models, so it is no OpenAI-compatible API.{reason} Such a "
            "URL usually ends in /v1."
        ) from None
    listing = listed[_choose_model(url, list(listed), served_model)]
    if listing.get("owned_by") == "llamacpp":
        return LlamaServer(connection, listing)
    if listing.get("owned_by") == "vllm":
        return Vllm(connection, listing)
    if connection.try_own("/api/version").get("version"):
        return Ollama(connection, listing)
    return Server(connection, listing)


def _choose_model(url: str, names: list[str], wanted: str | None) -> str:
    """Return the name of the model to ask. Some servers would answer to any name, silently."""
    if not names:
        raise InputError(f"{url}: serves no model. Load one, and run the command again.")
    if wanted is None:
        if len(names) > 1:
            raise InputError(
                f"{url}: serves {format_names(names)}. Choose one with --served-model."
            )
        return names[0]
    for name in (wanted, f"{wanted}:latest"):
        if name in names:
            return name
    raise InputError(f'--served-model: {url} has no "{wanted}". {suggest(wanted, names)}')


def _by_transformers_names(settings: Mapping[str, Any]) -> dict[str, float]:
    return {ours: float(settings[own]) for own, ours in _SAMPLING_NAMES.items() if own in settings}
