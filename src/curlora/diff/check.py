"""A check: some prompts, and a function that scores a model's reply to each."""

import math
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from curlora.data.examples import Example
from curlora.errors import InputError, suggest
from curlora.targets.target import Prompt, Reply

_NEEDS = ("chat", "tools", "thinking")
_SHOWN_LENGTH = 60


@dataclass(frozen=True)
class Case:
    """One prompt of a check.

    Args:
        prompt: A text, or the messages of a chat, each with a `role` and a `content`.
        expected: Anything that the check's `score` function needs, such as the right answer.
        tools: JSON schemas of the functions that the model may call.
    """

    prompt: str | Sequence[Mapping[str, Any]]
    expected: Any = None
    tools: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not (self.prompt and (isinstance(self.prompt, str) or _is_chat(self.prompt))):
            raise InputError(
                f"Case({_shorten(self.prompt)}): the prompt must be a text, or a list of messages "
                'such as [{"role": "user", "content": "Hello"}].'
            )
        if not isinstance(self.prompt, str) and self.prompt[-1]["role"] == "assistant":
            raise InputError(
                f"Case({_shorten(self.prompt[-1])}): its last message is the assistant's, so the "
                "model has nothing to reply to. Move that answer to `expected`."
            )

    def as_prompt(self) -> Prompt:
        """Return the request that a model is sent for this case."""
        if isinstance(self.prompt, str):
            return Prompt(self.prompt, tools=self.tools)
        return Prompt(messages=self.prompt, tools=self.tools)


@dataclass(frozen=True)
class Check:
    """One thing that a model should be able to do. `diff` reports whether a fine-tune lost it.

    Args:
        name: What reports call the check.
        cases: The prompts. Confirming a fall takes at least 20, and the built-in checks have 64.
        score: Is given a `Reply` and its `Case`. Returns True, False, or a number from 0 to 1.
        max_tokens: The most tokens that a reply may have.
        needs: What the model must support: "chat", "tools" or "thinking". With "thinking", the
            model is allowed to think before it answers.
        stop: A reply also ends at any of these strings.
    """

    name: str
    cases: Sequence[Case]
    score: Callable[[Reply, Case], float]
    max_tokens: int = 32
    needs: Collection[str] = frozenset()
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError(f"Check({_shorten(self.name)}): its first argument must be its name.")
        problem = self._problem()
        if problem:
            raise InputError(f"check {self.name}: {problem}")

    def examples(self) -> list[Example]:
        """Return the cases as the rows of a task, which is how a run folder stores them."""
        rows = []
        for index, case in enumerate(self.cases):
            row = case.as_prompt().as_example(index, f"check {self.name}, case {index + 1}")
            answers = _as_texts(case.expected)
            rows.append(replace(row, label=answers[0] if answers else "", answers=answers))
        return rows

    def groups(self) -> list[str]:
        """Return a number for each case, which is the same for cases that have the same prompt.

        A model gives those the same reply, so they are one piece of evidence and not several.
        """
        numbers: dict[str, int] = {}
        prompts = (repr(case.as_prompt()) for case in self.cases)
        return [str(numbers.setdefault(prompt, len(numbers))) for prompt in prompts]

    def score_replies(self, replies: Sequence[Reply]) -> list[float]:
        """Score one reply for each case. Raise `InputError` if the `score` function fails."""
        scores = []
        for number, (reply, case) in enumerate(zip(replies, self.cases, strict=True), start=1):
            try:
                value = self.score(reply, case)
            except Exception as error:  # the user's code may raise anything
                frame = traceback.extract_tb(error.__traceback__)[:2][-1]
                place = f" at {frame.filename}, line {frame.lineno}"
                if frame.filename == __file__:  # the call itself failed
                    place = ""
                raise InputError(
                    f"{self._describe_case(number)}: `score` raised {type(error).__name__}{place}: "
                    f"{error}. The reply was {_shorten(reply.text)}. `score` is called as "
                    "score(reply, case), and must cope with any reply."
                ) from error
            if not _is_score(value):
                raise InputError(
                    f"{self._describe_case(number)}: `score` returned {_shorten(value)}. It must "
                    "return True, False, or a number from 0 to 1."
                )
            scores.append(float(value))
        return scores

    def _describe_case(self, number: int) -> str:
        """Return how error messages refer to the case with this number, counted from 1."""
        prompt = self.cases[number - 1].prompt
        text = prompt if isinstance(prompt, str) else prompt[-1].get("content")
        return f"check {self.name}, case {number} ({_shorten(text)})"

    def _problem(self) -> str | None:
        """Return a message about the first invalid argument of this check, or None."""
        is_list = isinstance(self.cases, Sequence) and len(self.cases) > 0
        if not (is_list and all(isinstance(case, Case) for case in self.cases)):
            return '`cases` must be a list of cases, such as [curlora.Case("Hello")].'
        if not callable(self.score):
            return "`score` must be a function, which is called as score(reply, case)."
        if not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            return f"`max_tokens` is {self.max_tokens!r}. Give a whole number, 1 or more."
        for name, value in (("needs", self.needs), ("stop", self.stop)):
            is_collection = isinstance(value, Collection) and not isinstance(value, str)
            if not (is_collection and all(isinstance(each, str) and each for each in value)):
                return f"`{name}` is {value!r}. Give a list of strings."
        for need in self.needs:
            if need not in _NEEDS:
                return f'`needs` has "{need}". {suggest(need, _NEEDS)}'
        return None


def _is_chat(prompt: object) -> bool:
    """Return whether `prompt` is a sequence of messages with a role, and content or tool calls."""
    if not isinstance(prompt, Sequence):
        return False
    return all(
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
        for message in prompt
    )


def _is_score(value: object) -> bool:
    """Return whether `value` is a boolean, or a number from 0 to 1."""
    if isinstance(value, np.bool_):
        return True
    return isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= 1


def _as_texts(expected: object) -> tuple[str, ...]:
    """Spell out what a case expects, for the `gold` column of the stored rows."""
    if expected is None:
        return ()
    if isinstance(expected, list | tuple):
        return tuple(map(str, expected))
    if isinstance(expected, set | frozenset):
        return tuple(sorted(map(str, expected)))
    return (str(expected),)


def _shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."
