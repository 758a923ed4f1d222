"""What a built-in check has that a user's does not, and helpers for writing its cases."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from curlora.chat.open_prompts import under_system
from curlora.diff.built_in_prompts import prompt_data
from curlora.diff.check import Case, Check

NEEDS_CHAT = frozenset(["chat"])
MIN_BASE_SCORE = 0.2
"""Below this score, the base model cannot do a check, since a fall of 15 points has no room."""
TRIAL_ROWS = 8
"""How many cases of each level the base model is tried on, to choose a level."""


@dataclass(frozen=True)
class BuiltInCheck(Check):
    """A check that passes or fails each row, and that `diff` may adapt to the models.

    Args:
        in_rounds: Ask the cases in rounds, and stop as soon as the outcome is clear.
        may_retry: If replies fail only by being cut off, ask them again with more room. A wordier
            model is then not taken for a worse one.
        is_optional: Leave the check out if the base model cannot do it, since it is slow.
        levels: The cases of each level of difficulty, easiest first. The first `TRIAL_ROWS` of each
            only choose the level, and the others then replace `cases`.
    """

    in_rounds: bool = True
    may_retry: bool = True
    is_optional: bool = False
    levels: Mapping[str, Sequence[Case]] = field(default_factory=dict)

    def with_system(self, system: str | None) -> "BuiltInCheck":
        """Return the check with `system` as the system prompt of every case."""
        if not system:
            return self

        def changed(cases: Sequence[Case]) -> list[Case]:
            return [replace(case, prompt=under_system(case.prompt, system)) for case in cases]

        levels = {label: changed(cases) for label, cases in self.levels.items()}
        return replace(self, cases=changed(self.cases), levels=levels)

    def limited(self, rows: int | None) -> "BuiltInCheck":
        """Return the check with at most `rows` cases to score, at any level."""
        if rows is None:
            return self
        levels = {label: cases[: TRIAL_ROWS + rows] for label, cases in self.levels.items()}
        return replace(self, cases=self.cases[:rows], levels=levels)


def chat(*turns: str) -> list[Mapping[str, Any]]:
    """Return messages in which the user and the assistant take turns, starting with the user."""
    return [
        {"role": "assistant" if number % 2 else "user", "content": turn}
        for number, turn in enumerate(turns)
    ]


def city_tool(name: str, description: str) -> dict[str, Any]:
    """Return the JSON schema of a tool whose only argument is a city."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": name, "description": description, "parameters": city}
    return {"type": "function", "function": function}


def check_data(name: str) -> Any:
    """Return the entry called `name` in the `checks` table of prompts.toml."""
    return prompt_data()["checks"][name]


def shuffled(name: str, cases: Iterable[Case], count: int) -> list[Case]:
    """Return `count` of the cases, in an order that depends only on the check's name."""
    found = list(cases)
    Random(name).shuffle(found)
    return found[:count]
