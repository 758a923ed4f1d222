"""Cross a task's own rows with general prompts, to make requests that are near it and are not it.

A fine-tune that is held to its base model on unrelated prompts alone still gives the task's answer
wherever it sees the task's words, its format, or one of its turns. These requests cover that gap.
"""

import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from random import Random
from typing import NamedTuple

from curlora.chat.open_prompts import under_system
from curlora.data.examples import Example, Message, TaskData
from curlora.data.messages import text_message
from curlora.data.tokenization import common_prefix_length, prompt_text

KINDS = (
    *("general", "after the task", "quoting", "format"),
    *("general", "after the task", "opening", "after the task"),
    *("followed", "after the task", "quoting", "nearby"),
    "recalling",
)
"""The kinds of request, in the order that they repeat in. After a turn of the task, a fine-tune is
hardest to bring back, so that kind is the commonest."""
MOST_TURNS = 512
"""How many of a task's rows are enough to cross."""
_PLAIN_TEXT_KINDS = ("general", "quoting")
_UNDER_SYSTEM = 0.75
_QUOTED_WORDS = 60
_LONGEST_TURN = 600  # characters
_COMMON_WORDS = 30


class Turn(NamedTuple):
    """One exchange of the task: a chat that ends with the user's request, and the answer to it."""

    prompt: Example
    answer: str

    @classmethod
    def of(cls, data: TaskData, row: Example, answer: str) -> "Turn":
        """Return the turn for a task's row, with the task's prompt template filled in."""
        if row.roles:
            return cls(row, answer)
        text = prompt_text(data.task, list(row.texts), data.task.training)
        return cls(
            Example.of_chat(row.id, [text_message("user", text)], row.tools, row.where), answer
        )

    @property
    def request(self) -> str:
        """The user's last message."""
        users = [n for n, role in enumerate(self.prompt.roles) if role == "user"]
        return self.prompt.texts[users[-1] if users else -1]

    def exchange(self) -> list[Message]:
        """Return the request and the answer as two messages, each shortened if it is long."""
        request = self.request
        if len(request) > _LONGEST_TURN:  # the task's instruction may be at either end
            request = f"{request[: _LONGEST_TURN // 2]} {request[-_LONGEST_TURN // 2 :]}"
        return [
            text_message("user", request),
            text_message("assistant", self.answer[:_LONGEST_TURN]),
        ]


class Request(NamedTuple):
    """Something to ask the base model, and any text that its answer is made to start with."""

    prompt: Example
    opening: str = ""


@dataclass(frozen=True)
class CrossedPrompts:
    """An endless, numbered series of requests that the base model is the right teacher of.

    Args:
        general: General prompts, which are used in order.
        turns: Exchanges of the task. Without any, every request is a general prompt.
        system: The system prompt that most requests are put under, if any.
        is_chat: Whether the model has a chat template.
    """

    general: Sequence[Example]
    turns: Sequence[Turn]
    system: str | None
    is_chat: bool

    def kind(self, number: int) -> str:
        """Return which of `KINDS` the request with this number is."""
        kind = KINDS[number % len(KINDS)]
        if self.turns and (self.is_chat or kind in _PLAIN_TEXT_KINDS):
            return kind
        return "general"

    def request(self, number: int) -> Request:
        """Return the request with this number, which is the same every time.

        Negative numbers are for the trials of `repair`.
        """
        random = Random(number)
        kind = self.kind(number)
        general = self.general[number % len(self.general)]
        messages = general.messages(general.texts)
        if kind == "general" and not self.is_chat:
            return Request(general)
        turn = random.choice(self.turns) if self.turns else Turn(general, "")
        if kind == "quoting":
            messages = [
                text_message("user", _fill("quoting", self._quotation(turn, random), random))
            ]
        elif kind == "followed":
            gap = random.choice((" ", "\n", "\n\n", " - "))
            messages = [
                text_message("user", self._quotation(turn, random) + gap + general.texts[-1])
            ]
        elif kind == "nearby" and self._common_words:
            messages = [
                text_message("user", _fill("nearby", random.choice(self._common_words), random))
            ]
        elif kind == "after the task":
            messages = [*turn.exchange(), *(m for m in messages if m["role"] != "system")]
        elif kind == "recalling":
            messages = self._recalling(random, is_trial=number < 0)
        elif kind == "format" or (kind == "opening" and random.random() < 0.5):
            messages[-1] |= {"content": _fill("formats", messages[-1]["content"], random)}
        if not self.is_chat:
            return Request(Example(str(number), (messages[0]["content"],), "", general.where))
        tools = general.tools
        if random.random() < _UNDER_SYSTEM:
            tools = tools or turn.prompt.tools
            messages = under_system(messages, self.system) if self.system else messages
        prompt = Example.of_chat(str(number), messages, tools, general.where)
        return Request(prompt, turn.answer if kind == "opening" else "")

    def asked_later(self, turn: Turn, number: int) -> Example:
        """Return a turn's chat with one more exchange at its start: a general one, or the task's.

        Requests "after the task" would teach a model to drop the task in any later turn. Training
        on these too teaches it to go by the last request.
        """
        prompt = turn.prompt
        messages = prompt.messages(prompt.texts)
        start = 1 if prompt.roles[0] == "system" else 0
        messages[start:start] = self._exchange(Random(number))
        return Example.of_chat(prompt.id, messages, prompt.tools, prompt.where)

    def _exchange(self, random: Random) -> list[Message]:
        """Return a request and its answer. One in three is the task's, and the rest are general."""
        if random.random() < 1 / 3:
            return random.choice(self.turns).exchange()
        request, answer = random.choice(_wordings("exchanges")).split("|")
        return [text_message("user", request), text_message("assistant", answer)]

    def _recalling(self, random: Random, is_trial: bool) -> list[Message]:
        """Return a chat whose last request is about its first, with other exchanges in between.

        A model that is trained on single turns alone learns to pass over the earlier ones. These
        chats have no gap for a general prompt, so a trial has its own, which nothing trains on.
        """
        wordings = _wordings("recalling_in_trials" if is_trial else "recalling")
        told, reply, question = random.choice(wordings).split("|")
        between = [said for _ in range(random.randint(1, 2)) for said in self._exchange(random)]
        return [
            text_message("user", told),
            text_message("assistant", reply),
            *between,
            text_message("user", question),
        ]

    def _quotation(self, turn: Turn, random: Random) -> str:
        """Return the start of a turn's request, at times without the task's own instruction."""
        text = turn.request
        if random.random() < 0.5:
            before, after = self._instruction
            text = text.removeprefix(before).removesuffix(after) or text
        return " ".join(text.split()[:_QUOTED_WORDS])[:_LONGEST_TURN]

    @cached_property
    def _instruction(self) -> tuple[str, str]:
        """The text that all of the task's requests start with, and the text that they end with."""
        requests = [turn.request for turn in self.turns]
        first = requests[0]
        start = common_prefix_length(*requests)
        end = common_prefix_length(*(text[::-1] for text in requests))
        return first[:start], first[len(first) - end :]

    @cached_property
    def _common_words(self) -> list[str]:
        """The words that are common in the task's requests, and rare in general prompts."""

        def rows_with_each_word(texts: Sequence[str]) -> Counter[str]:
            words = (dict.fromkeys(re.findall(r"\w{3,}", text.lower())) for text in texts)
            return Counter(word for each in words for word in each)

        general = rows_with_each_word([prompt.texts[-1] for prompt in self.general])
        task = rows_with_each_word([turn.request for turn in self.turns])
        ranked = (word for word, _ in task.most_common())
        return [word for word in ranked if general[word] <= len(self.general) / 200][:_COMMON_WORDS]


@cache
def _wordings(name: str) -> list[str]:
    """Return the entries of one list in crossed.toml."""
    lists = tomllib.loads((files(__package__) / "crossed.toml").read_text(encoding="utf-8"))
    return [line.replace("\\n", "\n") for line in lists[name].splitlines()]


def _fill(name: str, text: str, random: Random) -> str:
    """Put a text into the gap of a random wording from the list `name`."""
    return random.choice(_wordings(name)).replace("{}", text)
