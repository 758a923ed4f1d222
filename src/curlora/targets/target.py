"""A model that can be asked. Requests and replies are text, so a check never sees a tokenizer."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from curlora.data.examples import Example
from curlora.store.finding_records import Finding


@dataclass(frozen=True)
class Prompt:
    """What a model is asked: a text, or the messages of a chat.

    Args:
        text: For a chat model, the user's only turn. Any other model continues it.
        messages: In place of `text`: turns with a `role` and a `content`, as chat templates take.
        tools: JSON schemas of the functions that the model may call.
    """

    text: str = ""
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Any] = ()

    @classmethod
    def of(cls, example: Example) -> "Prompt":
        """Return the prompt of a row, without its answer."""
        if example.roles:
            return cls(messages=example.messages(example.texts), tools=example.tools)
        return cls(example.texts[0], tools=example.tools)

    def as_example(self, number: int, where: str) -> Example:
        """Return the prompt as an unlabelled row of a task.

        Args:
            number: The row's id.
            where: How error messages refer to the row.
        """
        example = Example.of_chat(str(number), self.messages, self.tools, where)
        return example if self.messages else replace(example, texts=(self.text,))


@dataclass(frozen=True)
class Reply:
    """What a model wrote in answer to one prompt.

    Args:
        text: The answer, without any reasoning or special tokens.
        reasoning: What the model thought first, if it was allowed to think.
        tool_calls: Each call that it made, with a `name` and `arguments`.
        tokens: The ids of the tokens that it wrote, without the one that ended the reply.
        finish_reason: "stop" if the model ended the reply, and "length" if it was cut off.
    """

    text: str
    reasoning: str = ""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    tokens: Sequence[int] = ()
    finish_reason: Literal["stop", "length"] = "stop"


@dataclass(frozen=True)
class TokenLogprobs:
    """How likely a model finds each token of one continuation.

    Args:
        tokens: The continuation's tokens, as the tokenizer spells them.
        logprobs: The natural log-probability of each, given all that precedes it.
        top: At each position, the log-probabilities of the likeliest tokens, by their spelling.
    """

    tokens: Sequence[str]
    logprobs: Sequence[float]
    top: Sequence[Mapping[str, float]]


class ReplyRequest(NamedTuple):
    """The arguments of `Target.generate`."""

    prompts: Sequence[Prompt]
    max_tokens: int
    stop: Sequence[str] = ()
    thinking: bool = False


class Target(Protocol):
    """The interface to a language model: it generates replies, and scores given continuations."""

    @property
    def name(self) -> str:
        """What reports and progress lines call the model."""

    @property
    def fingerprint(self) -> str | None:
        """A hash of all that decides the model's replies. With None, nothing is cached."""

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int,
        stop: Sequence[str] = (),
        thinking: bool = False,
    ) -> list[Reply]:
        """Return the model's greedy reply to each prompt.

        Args:
            prompts: What to ask.
            max_tokens: The most tokens that a reply may have.
            stop: A reply also ends at any of these strings.
            thinking: Let a model that can think do so before it answers.
        """

    def logprobs(
        self, prompts: Sequence[Prompt], continuations: Sequence[str], *, top_k: int = 0
    ) -> list[TokenLogprobs]:
        """Return the log-probability of each token of each continuation, given its prompt.

        Args:
            prompts: What was asked.
            continuations: One answer for each prompt.
            top_k: How many of the likeliest tokens to list at each position.
        """


class Source(Protocol):
    """A handle on a model that need not be loaded yet. `open` gives the model as a `Target`."""

    @property
    def name(self) -> str:
        """What reports call the model."""

    @property
    def findings(self) -> Sequence[Finding]:
        """What looks wrong with the model's files, before it is asked anything."""

    @property
    def fingerprint(self) -> str | None:
        """The `fingerprint` of the target that `open` gives."""

    @property
    def is_adapter(self) -> bool:
        """Whether it is an adapter on the base model, and not a whole model."""

    @property
    def location(self) -> str | None:
        """The model's folder or Hub id, as the user gave it. None for a model in memory."""

    def open(self) -> AbstractContextManager[Target]:
        """Return a context manager that yields the model as a `Target`."""
