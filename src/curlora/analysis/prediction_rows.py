"""The table's rows, checked and sorted into runs and stages."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from curlora.analysis.metrics import ROUNDING
from curlora.data.cells import cell_text, label_spelling, listed
from curlora.data.readers import Table
from curlora.errors import InputError, suggest

_REQUIRED = ("stage", "task", "example")
_WORDS = (*_REQUIRED, "method", "seed", "order", "prediction", "gold", "score", "group", "trained")


class RunKey(NamedTuple):
    method: str
    seed: int
    order: int

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}, order {self.order}"


class Answer(NamedTuple):
    prediction: str
    gold: str
    score: float | None
    group: str
    row: int


@dataclass
class StageRows:
    answers: dict[str, dict[str, Answer]] = field(default_factory=lambda: defaultdict(dict))
    """By task, then example."""
    log_probs: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    """By text, then window."""
    trained: set[str] = field(default_factory=set)


def sort_rows(table: Table) -> dict[RunKey, dict[str, StageRows]]:
    """Each run's stages, by what the `stage` column calls them, in the table's order."""
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows.")
    columns = {
        name: table.read(name, name, label_spelling) for name in _WORDS if table.matching(name)
    }
    if table.matching("log_prob"):
        columns["log_prob"] = table.read("log_prob", "log_prob", _numbers_as_text)
    scored_otherwise = "score" in columns or "log_prob" in columns
    for name in _REQUIRED if scored_otherwise else (*_REQUIRED, "prediction", "gold"):
        if name not in columns:
            raise InputError(
                f'{table.origin}: there is no column "{name}", only {listed(table.columns)}. A '
                "table of predictions has method, seed, order, stage, task, example, prediction "
                "and gold."
            )
    runs: dict[RunKey, dict[str, StageRows]] = defaultdict(lambda: defaultdict(StageRows))
    for index in range(len(table)):
        row = _Row(table, columns, index)
        method = row.required("method") if "method" in columns else "model"
        stage = runs[RunKey(method, row.count("seed"), row.count("order"))][row.required("stage")]
        if trained := row.text("trained"):
            stage.trained.add(trained)
        task, example = row.required("task"), row.required("example")
        if row.text("log_prob"):
            stage.log_probs[task].setdefault(example, []).extend(row.log_probs())
        elif earlier := stage.answers[task].get(example):
            raise row.mistake(
                f'example "{example}" of {task} is there twice for this run and stage (see '
                f"{table.where(earlier.row)}). Remove one, or tell them apart by seed or order."
            )
        else:
            stage.answers[task][example] = row.answer()
    return runs


def _numbers_as_text(cell: Any) -> str:
    return str(cell) if isinstance(cell, list) else cell_text(cell).strip()


@dataclass(frozen=True, slots=True)
class _Row:
    table: Table
    columns: dict[str, list[str]]
    index: int

    def mistake(self, problem: str) -> InputError:
        return InputError(f"{self.table.where(self.index)}: {problem}")

    def text(self, name: str) -> str:
        return self.columns[name][self.index] if name in self.columns else ""

    def required(self, name: str) -> str:
        if text := self.text(name):
            return text
        raise self.mistake(f'the column "{name}" is empty. Fill it in.')

    def count(self, name: str) -> int:
        text = self.required(name) if name in self.columns else "0"
        if not text.isdecimal():
            raise self.mistake(f'the {name} is "{text}". Give a whole number, from 0.')
        return int(text)

    def answer(self) -> Answer:
        group = self.text("group")
        if not (written := self.text("score")):
            return Answer(self.text("prediction"), self.required("gold"), None, group, self.index)
        try:
            score = float(written)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise self.mistake(f'the score is "{written}". Give a finite number.')
        return Answer(self.text("prediction"), self.text("gold"), score, group, self.index)

    def log_probs(self) -> list[float]:
        written = self.text("log_prob")
        try:
            values = json.loads(written) if written.startswith("[") else [written]
            numbers = [float(value) for value in values]
        except (TypeError, ValueError):
            numbers = []
        if not numbers or not all(-math.inf < number <= ROUNDING for number in numbers):
            raise self.mistake(
                f'the log_prob is "{written[:40]}". Give a finite number that is at most 0, or a '
                "list of them. If these are losses, negate them."
            )
        return numbers


UNTRAINED = "initial"


@dataclass(frozen=True)
class Timeline:
    initial: StageRows
    stages: list[tuple[list[str], StageRows]]
    """The tasks that each stage trained, and its rows."""
    counted_from_zero: bool = False

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for trained, _ in self.stages for task in trained))


def timeline(stages: dict[str, StageRows], tasks: list[str], where: str) -> Timeline:
    """Stages are numbers, or the names of the tasks that they trained."""
    stages = dict(stages)
    initial = stages.pop(UNTRAINED, None)
    if not all(name.isdecimal() for name in stages) or set(stages) <= set(tasks):
        initial = initial or (stages.pop("0", None) if "0" not in tasks else None)
        named = [
            (_named(rows.trained or {name}, tasks, where), rows) for name, rows in stages.items()
        ]
        return Timeline(initial or StageRows(), named)

    numbered = {int(name): stages[name] for name in sorted(stages, key=int)}
    from_zero = 0 in numbered and (initial is not None or _follows_training(numbered[0]))
    if not from_zero:
        initial = initial or numbered.pop(0, None)
    initial = initial or StageRows()
    seen, found = set(initial.answers), []
    for number, rows in numbered.items():
        new = [task for task in rows.answers if task not in seen]
        seen.update(new)
        if rows.trained:
            new = _named(rows.trained, tasks, where)
        elif len(new) != 1 and not (new and len(numbered) == 1):
            raise InputError(
                f"{where}: {len(new)} tasks are scored for the first time at stage {number}, so it "
                'is not clear what that stage trained. Name the task in a column "trained".'
            )
        found.append((new, rows))
    return Timeline(initial, found, from_zero)


def _follows_training(stage: StageRows) -> bool:
    """Whether a stage 0 looks like the first task's, not like the untrained model's."""
    return bool(stage.trained) or (len(stage.answers) == 1 and not stage.log_probs)


def _named(names: set[str], tasks: list[str], where: str) -> list[str]:
    trained = [
        part.strip()
        for name in sorted(names)
        for part in ([name] if name in tasks else name.split("+"))
    ]
    for name in trained:
        if name not in tasks:
            raise InputError(
                f'{where}: a stage is said to train "{name}", which is not a task in the table. '
                f'{suggest(name, tasks)} A stage is a number, a task, or "{UNTRAINED}".'
            )
    return trained
