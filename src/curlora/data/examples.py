"""Labelled examples, as every later layer sees them."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from curlora.experiment import Task


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    """The row's number in its source, from 0."""
    texts: tuple[str, ...]
    label: str
    where: str
    """The file and line, for messages."""
    group: str | None = None


@dataclass(frozen=True)
class Split:
    examples: list[Example]

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(example.label for example in self.examples).items()))

    @cached_property
    def digest(self) -> str:
        """Covers the texts and label names as read, in order."""
        rows = hashlib.sha256()
        for example in self.examples:
            rows.update(json.dumps([example.texts, example.label]).encode())
        return rows.hexdigest()[:32]


class AbsentSplit(Split):
    """Training rows that were trained on and whose file is gone. Only their summary is left."""

    def __init__(self, counts: dict[str, int], digest: str) -> None:
        super().__init__([])
        vars(self).update(counts=counts, digest=digest)

    def __len__(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class TaskData:
    task: Task
    classes: list[str]
    train: Split
    eval: Split
    notices: tuple[str, ...] = ()
    """Whatever was skipped or decided while reading, for the user to see."""

    @property
    def name(self) -> str:
        return self.task.name
