"""Guess the settings of each task in the files that `init` is given, and try them on its rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from curlora.config import TaskConfig
from curlora.config.document import Document
from curlora.data.examples import TaskData
from curlora.data.guessing.answers import guess_lengths, guess_scoring
from curlora.data.guessing.columns import Columns
from curlora.data.guessing.layouts import guess_layout
from curlora.data.guessing.splits import Part
from curlora.data.model_tokenizer import ModelTokenizer
from curlora.data.rows import IncompleteRowsError
from curlora.data.tables import format_names, label_key
from curlora.data.tasks import load_task
from curlora.errors import InputError

_MANY_ROWS = 10_000
_LIMITS = {"train": 5000, "eval": 2000}
_PERIOD = re.compile(
    r"(?i)\d+|(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?![a-z])"
)


@dataclass
class TaskGuess:
    """One task as guessed. A file that cannot be read gets one too, for the user to mend.

    Args:
        settings: The task's entry, with its paths as they were given.
        remarks: For the user, by setting.
        notices: What else the user should know.
        columns: The names of its source's columns.
        data: Its rows, if they could be read with these settings.
    """

    settings: dict[str, Any]
    remarks: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    data: TaskData | None = None

    def fit_to_model(self, tokenizer: ModelTokenizer | None) -> None:
        """Set the lengths of a task that answers in words.

        Args:
            tokenizer: The model's, if it can be had.
        """
        if self.data and self.data.task.spec.has_answers and not self.data.task.spec.has_head:
            try:
                self.settings |= guess_lengths(self.data, tokenizer)
            except InputError:  # `check` reports it, once the file is written
                return


def guess_task(name: str, parts: Sequence[Part], has_template: bool) -> TaskGuess:
    """Guess a task's sources, layout and metric.

    Args:
        name: The task's name.
        parts: Its splits, in the order that `group_into_tasks` gives.
        has_template: Whether the model has a chat template.
    """
    first, guess = parts[0], TaskGuess({"name": name})
    is_watched = not first.is_for_training
    guess.settings["eval" if is_watched else "train"] = {"path": first.path, **first.options}
    if is_watched:
        guess.settings |= {"watch": True, "format": "label_words"}  # a head would need training
        guess.notices.append(
            f"{first}: is named as rows to evaluate on, so it is only scored. To train on it, "
            "change `eval` to `train`, and remove `watch`."
        )
    try:
        _fill_in(guess, parts, has_template)
        guess.data = _load(guess)
    except InputError as error:
        guess.notices.append(str(error))
    if guess.data and guess.data.task.spec.generates:
        guess.settings |= guess_scoring(guess.data)
    return guess


def shared_head_notices(guesses: Sequence[TaskGuess]) -> Iterator[str]:
    """Suggest one head for files with the same columns, whose classes overlap or come monthly."""
    groups: list[set[int]] = []
    heads = [n for n, g in enumerate(guesses) if g.data and g.data.task.spec.has_head]
    for pair in combinations(heads, 2):
        if _look_like_one_classifier(*(guesses[n] for n in pair)):
            linked = [group for group in groups if group.intersection(pair)]
            groups = [*(g for g in groups if g not in linked), set(pair).union(*linked)]
    for group in groups:
        names = format_names([guesses[n].settings["name"] for n in sorted(group)])
        yield (
            f"{names}: these look like one classifier that is trained on more rows. If so, give "
            "each `head: shared`, so that they share a head."
        )


def _look_like_one_classifier(first: TaskGuess, second: TaskGuess) -> bool:
    classes = [set(map(label_key, g.data.classes)) for g in (first, second) if g.data]
    series = {_PERIOD.sub("", guess.settings["name"]) for guess in (first, second)}
    is_related = set.intersection(*classes) or len(series) == 1
    return set(first.columns) == set(second.columns) and bool(is_related)


def _fill_in(guess: TaskGuess, parts: Sequence[Part], has_template: bool) -> None:
    first, settings = parts[0], guess.settings
    guess.columns, columns = first.table.columns, Columns.of(first.table)
    if not len(first.table):
        raise InputError(f"{first.table.origin}: there are no rows. Give a file that has some.")
    dividing = [column for column in columns.all if column.name in first.options.get("where", {})]
    if not (layout := guess_layout(columns.without(*dividing), has_template)):
        raise InputError(
            f"{first.table.origin}: no columns look like a text with its label or answer "
            f"({format_names(guess.columns)})."
        )
    used = {"eval" if "watch" in settings else "train": first}
    target = layout.settings.get("label") or layout.settings.get("answer")
    for part in parts[1:]:
        if "eval" in used or part.role == "train":
            guess.notices.append(f"{part}: is not used, since {used.get('eval', first)} is.")
        elif target and not _has_labels(part, target):
            guess.notices.append(f"{part}: is not used, since it has no labels.")
        else:
            used["eval"] = part
    for role, part in used.items():
        source = settings[role] = {"path": part.path, **part.options}
        if where := source.get("where", {}) | layout.where:
            source["where"] = where
        if part.rows > _MANY_ROWS:
            source["limit"] = _LIMITS[role]
            guess.remarks[role] = f"a sample of its {part.rows:,} rows"
    settings |= layout.settings
    guess.remarks |= layout.remarks


def _has_labels(part: Part, column: str) -> bool:
    """Published test sets leave their labels out, or give -1 for each."""
    table = part.table.with_nested([column])
    if not table.matching(column):
        return False
    cells = table.column(column, "label")
    for name, values in part.options.get("where", {}).items():
        wanted, marks = set(map(label_key, values)), table.read(name, "where", label_key)
        cells = [cell for cell, mark in zip(cells, marks, strict=True) if mark in wanted]
    return any(str(cell).strip() not in ("", "None", "-1", "?") for cell in cells)


def _load(guess: TaskGuess) -> TaskData:
    """Load the task, and have it skip the rows that lack a label or a text."""
    while True:
        try:
            task = Document({}, origin=guess.settings["name"]).validate(TaskConfig, guess.settings)
            return load_task(task, data_seed=0, data_dir=None)
        except IncompleteRowsError as gaps:
            guess.settings[gaps.setting], guess.remarks[gaps.setting] = True, gaps.reason
