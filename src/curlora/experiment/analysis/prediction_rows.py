"""Parse another tool's table of predictions into runs and stages, for `curlora score`."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from curlora.data.cells import cell_text, normalize_label, parse_structure
from curlora.data.tables import Table
from curlora.errors import InputError, suggest
from curlora.experiment.analysis.metrics import ROUNDING
from curlora.names import format_names

_INITIAL = "initial"  # the `stage` of the untrained model
_REQUIRED = ("stage", "task", "example")
_COLUMN_NAMES = (
    *_REQUIRED,
    "method",
    "seed",
    "order",
    "prediction",
    "gold",
    "score",
    "group",
    "trained",
)


class RunKey(NamedTuple):
    """The columns that identify a run."""

    method: str
    seed: int
    order: int

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}, order {self.order}"


class Answer(NamedTuple):
    """One example's prediction. `row` is its index in the table, for error messages."""

    prediction: str
    gold: str
    score: float | None
    group: str
    row: int


@dataclass
class StageRows:
    """One stage's rows: `answers` by task and example, and `log_probs` by text and window."""

    answers: dict[str, dict[str, Answer]] = field(default_factory=lambda: defaultdict(dict))
    log_probs: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    trained: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Timeline:
    """One run's stages in training order.

    Args:
        initial: The untrained model's rows.
        stages: For each stage, the tasks that it trained and its rows.
        counted_from_zero: Whether the table's stage 0 was read as the first trained stage.
    """

    initial: StageRows
    stages: list[tuple[list[str], StageRows]]
    counted_from_zero: bool = False

    @property
    def tasks(self) -> list[str]:
        """The tasks that the stages trained, in training order and without repeats."""
        return list(dict.fromkeys(task for trained, _ in self.stages for task in trained))

    @classmethod
    def infer(cls, stages: dict[str, StageRows], tasks: list[str], where: str) -> Self:
        """Build a run's timeline: order its stages, and infer which tasks each stage trained.

        Stages that are named after tasks keep the table's order, and numbered stages are sorted. A
        numbered stage trained the task in its `trained` column, or else the task that it scores for
        the first time. Raise `InputError` if that is ambiguous.

        Args:
            stages: The run's rows, by the value of the `stage` column.
            tasks: The names of all tasks in the table.
            where: The file and the run, for error messages.
        """
        stages = dict(stages)
        initial = stages.pop(_INITIAL, None)
        if not all(name.isdecimal() for name in stages) or set(stages) <= set(tasks):
            if initial is None and "0" not in tasks:
                initial = stages.pop("0", None)
            named = [
                (_task_names(rows.trained or {name}, tasks, where), rows)
                for name, rows in stages.items()
            ]
            return cls(initial or StageRows(), named)

        numbered = {int(name): stages[name] for name in sorted(stages, key=int)}
        from_zero = 0 in numbered and (initial is not None or _looks_trained(numbered[0]))
        if not from_zero:
            initial = initial or numbered.pop(0, None)
        initial = initial or StageRows()
        seen = set(initial.answers)
        found = []
        for number, rows in numbered.items():
            new = [task for task in rows.answers if task not in seen]
            seen.update(new)
            if rows.trained:
                new = _task_names(rows.trained, tasks, where)
            elif len(new) != 1 and not (new and len(numbered) == 1):
                raise InputError(
                    f"{where}: {len(new)} tasks are scored for the first time at stage {number}, "
                    "so it is not clear what that stage trained. Name the task in a column "
                    '"trained".'
                )
            found.append((new, rows))
        return cls(initial, found, from_zero)


def group_rows(table: Table) -> dict[RunKey, dict[str, StageRows]]:
    """Validate a table of predictions, and return its rows by run and then by `stage` value.

    Runs and stages keep the table's order. Raise `InputError` for a missing column, an invalid cell
    or an example that appears twice in one stage.
    """
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows.")
    columns = {
        key: table.read(key, key, normalize_label) for key in _COLUMN_NAMES if table.matching(key)
    }
    if table.matching("log_prob"):
        columns["log_prob"] = table.read("log_prob", "log_prob", _numbers_as_text)
    required = list(_REQUIRED)
    if "score" not in columns and "log_prob" not in columns:
        required += ["prediction", "gold"]
    for name in required:
        if name not in columns:
            raise InputError(
                f'{table.origin}: there is no column "{name}", only {format_names(table.columns)}. '
                "A table of predictions has method, seed, order, stage, task, example, "
                "prediction and gold."
            )
    runs: dict[RunKey, dict[str, StageRows]] = defaultdict(lambda: defaultdict(StageRows))
    for index in range(len(table)):
        row = _Row(table, columns, index)
        method = row.required("method") if "method" in columns else "model"
        run = runs[RunKey(method, row.whole_number("seed"), row.whole_number("order"))]
        stage = run[row.required("stage")]
        trained = row.text("trained")
        if trained:
            stage.trained.add(trained)
        task, example = row.required("task"), row.required("example")
        if row.text("log_prob"):
            stage.log_probs[task].setdefault(example, []).extend(row.log_probs())
        elif example in stage.answers[task]:
            earlier = stage.answers[task][example]
            raise row.error(
                f'example "{example}" of {task} is there twice for this run and stage (see '
                f"{table.where(earlier.row)}). Remove one, or tell them apart by seed or order."
            )
        else:
            stage.answers[task][example] = row.answer()
    return runs


def _numbers_as_text(cell: Any) -> str:
    """Return a `log_prob` cell, which holds a number or a list of numbers, as text."""
    return str(cell) if isinstance(cell, list) else cell_text(cell).strip()


@dataclass(frozen=True, slots=True)
class _Row:
    """Reads the cells of one row of the table. Its errors give the row's place in the file."""

    table: Table
    columns: dict[str, list[str]]
    index: int

    def error(self, problem: str) -> InputError:
        """Return an `InputError` whose message is the row's place in the file and `problem`."""
        return InputError(f"{self.table.where(self.index)}: {problem}")

    def text(self, name: str) -> str:
        """Return the cell in the column `name`, or "" if the table has no such column."""
        return self.columns[name][self.index] if name in self.columns else ""

    def required(self, name: str) -> str:
        """Return the cell in the column `name`. Raise `InputError` if it is empty."""
        text = self.text(name)
        if text:
            return text
        raise self.error(f'the column "{name}" is empty. Fill it in.')

    def whole_number(self, name: str) -> int:
        """Return the cell in the column `name` as an integer, or 0 if there is no such column."""
        text = self.required(name) if name in self.columns else "0"
        if not text.isdecimal():
            raise self.error(f'the {name} is "{text}". Give a whole number, from 0.')
        return int(text)

    def answer(self) -> Answer:
        """Return the row's prediction, gold answer, score and group as an `Answer`.

        Raise `InputError` if the score is not finite, or if both score and gold answer are empty.
        """
        group = self.text("group")
        written = self.text("score")
        if not written:
            return Answer(self.text("prediction"), self.required("gold"), None, group, self.index)
        score = _parse_number(written)
        if not math.isfinite(score):
            raise self.error(f'the score is "{written}". Give a finite number.')
        return Answer(self.text("prediction"), self.text("gold"), score, group, self.index)

    def log_probs(self) -> list[float]:
        """Return the row's log-probabilities. Raise `InputError` if any is not a valid one."""
        written = self.text("log_prob")
        values = parse_structure(written)
        if not isinstance(values, list):
            values = [written]
        numbers = [_parse_number(str(value)) for value in values]
        if not numbers or not all(-math.inf < number <= ROUNDING for number in numbers):
            raise self.error(
                f'the log_prob is "{written[:40]}". Give a finite number that is at most 0, or a '
                "list of them. If these are losses, negate them."
            )
        return numbers


def _parse_number(text: str) -> float:
    """Read a number with a decimal point or comma, or true or false. Anything else is NaN."""
    try:
        return float({"true": "1", "false": "0"}.get(text, text).replace(",", "."))
    except ValueError:
        return math.nan


def _looks_trained(stage: StageRows) -> bool:
    """Return whether a stage 0 looks like the first trained stage, not the untrained model."""
    return bool(stage.trained) or (len(stage.answers) == 1 and not stage.log_probs)


def _task_names(names: set[str], tasks: list[str], where: str) -> list[str]:
    """Return the tasks in stage names such as "a + b". Raise `InputError` for an unknown task."""
    trained: list[str] = []
    for name in sorted(names):
        parts = [name] if name in tasks else name.split("+")
        trained += [part.strip() for part in parts]
    for name in trained:
        if name not in tasks:
            raise InputError(
                f'{where}: a stage is said to train "{name}", which is not a task in the table. '
                f'{suggest(name, tasks)} A stage is a number, a task, or "{_INITIAL}".'
            )
    return trained
