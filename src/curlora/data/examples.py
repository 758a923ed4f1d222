"""Labelled examples and their splits, in the form that training and evaluation use."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from random import Random
from typing import Any, TypeVar

from curlora.config import TaskConfig
from curlora.data.answers import without_thinking
from curlora.data.cells import label_key

Message = dict[str, Any]
Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a task.

    Args:
        id: Its index among the source's rows, as a string. `where` has the line.
        texts: One text for each column of `TaskConfig.text`, or a chat's messages before the reply.
        label: The class, the right choice's text or the first answer. Empty for a row to predict.
        where: The file and line, for messages.
        group: A digest of the `group` column's value, since the value may be private.
        choices: The options of a multiple-choice question.
        answers: Every right answer of a generation task.
        roles: The author of each of a chat's `texts`.
        details: JSON with the rest of a chat: its "tools", and under each turn's index whatever
            that turn has besides its role and text. The reply's index is `len(texts)`. If the file
            had a chat template applied, "template" names its family.
    """

    id: str
    texts: tuple[str, ...]
    label: str
    where: str
    group: str | None = None
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    details: str = ""

    @classmethod
    def of_chat(
        cls, id: str, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any], where: str
    ) -> "Example":
        """Return an unlabelled row that holds a chat's messages, and the tools that it offers."""
        details: dict[str, Any] = {"tools": list(tools)} if tools else {}
        for index, message in enumerate(messages):
            rest = {key: value for key, value in message.items() if key not in ("role", "content")}
            if rest:
                details[str(index)] = rest
        texts = tuple(message.get("content") or "" for message in messages)
        roles = tuple(message["role"] for message in messages)
        return cls(
            id, texts, "", where, roles=roles, details=json.dumps(details) if details else ""
        )

    @property
    def has_class(self) -> bool:
        """Whether the row's label is a class, and not a choice, a written answer or missing."""
        return bool(self.label) and not (self.choices or self.answers)

    @property
    def text_hash(self) -> bytes:
        """A hash of the row's input, which is the same whatever the case and the spacing."""
        texts = (" ".join(text.casefold().split()) for text in (*self.texts, *self.choices))
        joined = "\n".join(texts).encode(errors="surrogatepass")
        return hashlib.blake2b(joined, digest_size=8).digest()

    @property
    def exact_hash(self) -> bytes:
        """A short hash that tells apart the spellings of texts that have one `text_hash`."""
        joined = "\n".join(self.texts).encode(errors="surrogatepass")
        return hashlib.blake2b(joined, digest_size=4).digest()

    @property
    def right_answers(self) -> list[str]:
        """The reference answers as they are scored, with any leading reasoning block removed."""
        return list(map(without_thinking, self.answers))

    @property
    def tools(self) -> list[Any]:
        """The schemas of the tools that the model may call in this chat."""
        return list(self._details().get("tools", ()))

    @property
    def applied_template(self) -> str:
        """The family of the chat template that the file had applied to this chat, or ""."""
        return str(self._details().get("template", ""))

    @property
    def makes_calls(self) -> bool:
        """Whether the reference reply contains tool calls."""
        return "tool_calls" in self.reply("")

    def messages(self, texts: Sequence[str]) -> list[Message]:
        """Return the chat's messages before the reply. A row that is no chat gives one user turn.

        Args:
            texts: The content of each message: `self.texts`, or truncated copies of those texts.
        """
        details = self._details()
        turns = zip(self.roles or ["user"], texts, strict=True)
        return [
            {"role": role, "content": text, **details.get(str(index), {})}
            for index, (role, text) in enumerate(turns)
        ]

    def reply(self, answer: str) -> Message:
        """Return the assistant's message with the content `answer`, and any other stored fields.

        A reply that makes tool calls keeps its stored content, and `answer` is ignored.
        """
        fields = self._details().get(str(len(self.texts)), {})
        return {"role": "assistant", "content": answer, **fields}

    def with_turns(self, turns: Sequence[int]) -> "Example":
        """Return the chat with only the turns that have these indices, and the same reply."""
        if len(turns) == len(self.texts):
            return self
        old = self._details()
        details = {key: value for key, value in old.items() if not key.isdigit()}
        for index, turn in enumerate([*turns, len(self.texts)]):
            if str(turn) in old:
                details[str(index)] = old[str(turn)]
        return replace(
            self,
            texts=tuple(self.texts[turn] for turn in turns),
            roles=tuple(self.roles[turn] for turn in turns),
            details=json.dumps(details) if details else "",
        )

    def _details(self) -> Any:
        """Return `details` parsed from JSON, or {} if there are none."""
        return json.loads(self.details) if self.details else {}


@dataclass(frozen=True)
class Split:
    """The training, development or evaluation examples of a task."""

    examples: list[Example]

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of rows in each class; empty for a task without classes."""
        return dict(sorted(Counter(row.label for row in self.examples if row.has_class).items()))

    @cached_property
    def text_hashes(self) -> list[bytes]:
        """The `text_hash` of each row."""
        return [row.text_hash for row in self.examples]

    @cached_property
    def exact_hashes(self) -> list[bytes]:
        """The `exact_hash` of each row."""
        return [row.exact_hash for row in self.examples]

    @cached_property
    def labels(self) -> list[str]:
        """The `label` of each row."""
        return [row.label for row in self.examples]

    @cached_property
    def ids(self) -> list[str]:
        """The `id` of each row."""
        return [row.id for row in self.examples]

    @cached_property
    def digest(self) -> str:
        """A hash of the texts and labels in order, the same for any spelling of the classes."""
        hasher = hashlib.sha256()
        key = cache(label_key)
        for row in self.examples:
            rest = [key(row.label)] if row.has_class else [row.label, row.choices, row.answers]
            chat = filter(None, [row.roles, row.details])
            hasher.update(json.dumps([row.texts, *rest, *chat]).encode())
        return hasher.hexdigest()[:32]


class AbsentSplit(Split):
    """A placeholder for a split whose rows are no longer available.

    The placeholder has no examples, but gives the length and class counts that a run folder stored
    for the split, and each row's hashes, label and id if it stored those.
    """

    def __init__(
        self,
        counts: dict[str, int],
        digest: str,
        rows: int | None = None,
        text_hashes: Sequence[bytes] = (),
        labels: Sequence[str] = (),
        ids: Sequence[str] = (),
        exact_hashes: Sequence[bytes] = (),
    ) -> None:
        super().__init__([])
        # Writing to the instance's dictionary fills in the cached properties of `Split`.
        vars(self).update(text_hashes=list(text_hashes), labels=list(labels), ids=list(ids))
        vars(self).update(exact_hashes=list(exact_hashes))
        vars(self).update(counts=counts, digest=digest, rows=rows or sum(counts.values()))

    def __len__(self) -> int:
        return int(vars(self)["rows"])


@dataclass(frozen=True)
class TaskData:
    """A task's settings with its loaded splits."""

    task: TaskConfig
    classes: list[str]  # with a shared head, the earlier tasks' classes come first
    train: Split
    eval: Split
    notices: tuple[str, ...] = ()  # what was skipped or decided while reading, for the user
    dev: Split | None = None
    thinks: bool = False  # whether it is asked with thinking on, whatever the model's settings
    drops_turns: bool = True  # False in run folders that began by cutting each turn of a long chat
    retired: frozenset[str] = frozenset()  # the classes that its head no longer predicts
    unamended: "TaskData | None" = None  # if `curlora amend` has changed it, what was read

    @property
    def as_read(self) -> "TaskData":
        """The task before any amendment, which is what keys and the manifest describe."""
        return self.unamended or self

    @property
    def name(self) -> str:
        """The task's name."""
        return self.task.name


def spread(rows: Sequence[Item], count: int) -> Sequence[Item]:
    """Return a random sample of at most `count` rows, in their original order.

    The seed is fixed, so the sample is the same on every call.
    """
    if len(rows) <= count:
        return rows
    return [rows[index] for index in sorted(Random(0).sample(range(len(rows)), count))]


def batched(rows: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Cut rows into batches of `size`, of which the last may be smaller."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def right_answer(data: TaskData, row: Example) -> str:
    """Return a row's answer as the model is to write it."""
    if row.answers:
        return row.right_answers[0]
    return (data.task.words or {}).get(row.label, row.label)
