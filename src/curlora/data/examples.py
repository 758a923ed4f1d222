"""Labelled examples, as every later layer sees them."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

from curlora.config import TaskConfig
from curlora.data.cells import label_key


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    """The row's number in its source, from 0."""
    texts: tuple[str, ...]
    """One for each of `Task.text`, or a chat's messages before the last."""
    label: str
    """The class, the right choice's text or the first answer. Empty for a row to predict."""
    where: str
    """The file and line, for messages."""
    group: str | None = None
    """A digest of the group's value, which may itself be private."""
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    """Every right answer of a generation task."""
    roles: tuple[str, ...] = ()
    """Who wrote each of a chat's `texts`."""

    @property
    def has_class(self) -> bool:
        return bool(self.label) and not (self.choices or self.answers)


@dataclass(frozen=True)
class Split:
    examples: list[Example]

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def counts(self) -> dict[str, int]:
        """Rows by class; empty for a task without classes."""
        return dict(sorted(Counter(row.label for row in self.examples if row.has_class).items()))

    @cached_property
    def digest(self) -> str:
        """Covers the texts and labels as read, in order, however the classes are spelled."""
        rows, key = hashlib.sha256(), cache(label_key)
        for row in self.examples:
            rest = [key(row.label)] if row.has_class else [row.label, row.choices, row.answers]
            roles = [row.roles] if row.roles else []
            rows.update(json.dumps([row.texts, *rest, *roles]).encode())
        return rows.hexdigest()[:32]


class AbsentSplit(Split):
    """Training rows that were trained on and whose file is gone. Only their summary is left."""

    def __init__(self, counts: dict[str, int], digest: str, rows: int | None = None) -> None:
        super().__init__([])
        vars(self).update(counts=counts, digest=digest, rows=rows or sum(counts.values()))

    def __len__(self) -> int:
        return int(vars(self)["rows"])


@dataclass(frozen=True)
class TaskData:
    task: TaskConfig
    classes: list[str]
    """With a shared head, the earlier tasks' classes come first."""
    train: Split
    eval: Split
    notices: tuple[str, ...] = ()
    """Whatever was skipped or decided while reading, for the user to see."""
    dev: Split | None = None

    @property
    def name(self) -> str:
        return self.task.name
