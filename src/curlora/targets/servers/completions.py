"""Read what a server wrote from its JSON, in the layouts of OpenAI's API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from curlora.data.tool_calls import Call, as_call
from curlora.targets.servers.connection import RefusedError

IMPOSSIBLE = -100.0
"""The log-probability that stands for minus infinity."""


class Token(NamedTuple):
    """A token that a server wrote, or lists as likely.

    Args:
        text: Its text. Some servers give none for a special token.
        logprob: Its natural log-probability.
        id: Its id, which only some servers give.
    """

    text: str
    logprob: float
    id: int | None = None

    @property
    def name(self) -> str:
        """What tells it from the server's other tokens."""
        return self.text or f"<{self.id}>"


class Position(NamedTuple):
    """One written token, and the tokens that were likeliest in its place."""

    written: Token
    top: list[Token]


@dataclass(frozen=True)
class Completion:
    """A server's answer to one request.

    Args:
        text: What it wrote, without any reasoning and tool calls that it parsed.
        reasoning: The reasoning that it parsed.
        tool_calls: The calls that it parsed.
        is_cut_off: Whether it stopped at a limit on the reply's length.
        positions: The tokens that it wrote. Empty if it gives no log-probabilities.
        tokens_read: How many tokens the prompt had, if it says.
    """

    text: str
    reasoning: str
    tool_calls: list[Call]
    is_cut_off: bool
    positions: list[Position]
    tokens_read: int | None

    @classmethod
    def of(cls, answer: Mapping[str, Any], url: str) -> "Completion":
        """Read the JSON of a chat completion, or of a plain one, that came from `url`.

        Raises:
            RefusedError: It is neither, or the server gave up on the request.
        """
        try:
            choice = answer["choices"][0]
            if choice["finish_reason"] not in ("stop", "length", "tool_calls"):
                raise ValueError(f"a reply that ended with {choice['finish_reason']!r:.40}")
            message = choice.get("message") or {"content": choice["text"]}
            usage = answer.get("usage") or {}
            return cls(
                text=str(message.get("content") or ""),
                reasoning=str(message.get("reasoning_content") or message.get("reasoning") or ""),
                tool_calls=list(filter(None, map(as_call, message.get("tool_calls") or []))),
                is_cut_off=choice["finish_reason"] == "length",
                positions=_positions(choice.get("logprobs") or {}),
                tokens_read=usage.get("prompt_tokens"),
            )
        except (LookupError, TypeError, AttributeError):
            raise RefusedError(url, "JSON that is no completion") from None
        except ValueError as error:
            raise RefusedError(url, str(error)) from None


def _positions(logprobs: Mapping[str, Any]) -> list[Position]:
    if "token_logprobs" in logprobs:  # the older layout, of plain completions
        written = map(_token, logprobs["tokens"], logprobs["token_logprobs"])
        tops = [[_token(*pair) for pair in top.items()] for top in logprobs["top_logprobs"]]
        return list(map(Position, written, tops))

    def read(entry: Mapping[str, Any]) -> Token:
        return _token(entry.get("token") or "", entry["logprob"], entry.get("id"))

    return [
        Position(read(entry), list(map(read, entry.get("top_logprobs") or [])))
        for entry in logprobs.get("content") or []
    ]


def _token(text: str, logprob: float | None, id: int | None = None) -> Token:
    # JSON has no minus infinity, so servers write null, or a number of their own.
    logprob = IMPOSSIBLE if logprob is None else max(IMPOSSIBLE, float(logprob))
    numbered = re.fullmatch(r"token_id:(\d+)", text)  # as vLLM is asked to name them
    return Token("", logprob, int(numbered[1])) if numbered else Token(text, logprob, id)
