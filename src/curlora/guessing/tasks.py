"""Guess the settings of each task in the files that `init` is given, and try them on its rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import TaskConfig
from curlora.config.document import Document
from curlora.data.cells import label_key
from curlora.data.examples import TaskData
from curlora.data.rows import IncompleteRowsError
from curlora.data.tables import name_key
from curlora.data.tasks import SingleClassError, load_task
from curlora.errors import InputError
from curlora.guessing.answers import guess_lengths, guess_scoring
from curlora.guessing.columns import Columns
from curlora.guessing.layouts import guess_layout
from curlora.guessing.splits import Part
from curlora.names import format_names

_MANY_ROWS = 10_000
_GENERATED_EVAL_ROWS = 2000
_PERIOD = re.compile(
    r"(?i)\d+|(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?![a-z])"
)


@dataclass
class TaskGuess:
    """The guessed settings of one task. An unreadable file gets a guess too, for the user to fix.

    Args:
        settings: The task's entry in the experiment file, with its paths as they were given.
        remarks: Comments for the user, keyed by the setting that each is about.
        notices: What else the user should know.
        columns: The names of the source's columns.
        data: The task's rows, if they could be read with these settings.
        only_class: The class of all the rows, if having one class is why they could not be read.
    """

    settings: dict[str, Any]
    remarks: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    data: TaskData | None = None
    only_class: str | None = None

    @property
    def classes(self) -> list[str]:
        """The classes that the task's training rows are known to have."""
        if self.only_class is not None:
            return [self.only_class]
        return self.data.classes if self.data else []

    @property
    def trains_a_head(self) -> bool:
        """Whether this is a classification task, which trains a head."""
        return "format" not in self.settings and bool(self.classes)

    def fit_to_model(self, tokenizer: ModelTokenizer | None) -> None:
        """Add the length settings that fit the model, if this task is answered in words.

        Args:
            tokenizer: The model's tokenizer, or None if it is not available.
        """
        if self.data and self.data.task.spec.has_answers and not self.data.task.spec.has_head:
            try:
                self.settings |= guess_lengths(self.data, tokenizer)
            except InputError:  # `check` reports it, once the file is written
                return

    def limit_large_splits(self) -> None:
        """Add a notice about a large training split, and limit a large generation evaluation.

        Above 10,000 rows, training still uses every row, but a generation task's `eval` is sampled
        down to 2,000.
        """
        if not self.data:
            return
        name = self.data.name
        trained, scored = len(self.data.train), len(self.data.eval)
        if trained > _MANY_ROWS:
            self.notices.append(
                f"{name}: trains on all of its {trained:,} rows. For a quicker first try, give "
                "`train` a `limit`."
            )
        if scored > _MANY_ROWS and self.data.task.spec.generates and "eval" in self.settings:
            self.settings["eval"]["limit"] = _GENERATED_EVAL_ROWS
            self.remarks["eval"] = "a sample, since writing every answer at every stage is slow"


def guess_task(name: str, parts: Sequence[Part], has_template: bool) -> TaskGuess:
    """Guess a task's sources, layout and metric from its files, and return a `TaskGuess`.

    Errors in the data become the guess's notices, and are not raised.

    Args:
        name: The task's name.
        parts: Its splits, in the order that `group_into_tasks` gives.
        has_template: Whether the model has a chat template.
    """
    first = parts[0]
    guess = TaskGuess({"name": name})
    is_watched = not first.is_for_training
    guess.settings["eval" if is_watched else "train"] = {"path": first.path, **first.options}
    if is_watched:
        guess.settings |= {"watch": True, "format": "label_words"}  # a head would need training
        guess.notices.append(
            f"{first}: is named as rows to evaluate on, so it is only scored. To train on it, "
            "change `eval` to `train`, and remove `watch`."
        )
    try:
        _add_layout_and_sources(guess, parts, has_template)
        guess.data = _load(guess)
    except InputError as error:
        guess.notices.append(str(error))
        if isinstance(error, SingleClassError):
            guess.only_class = error.label
    if guess.data and guess.data.task.spec.generates:
        guess.settings |= guess_scoring(guess.data)
    return guess


def share_heads(guesses: Sequence[TaskGuess]) -> list[str]:
    """Set the same `head` on tasks that look like one classifier trained on successive files.

    Such tasks have the same columns, and either overlapping classes or names that differ only by a
    number or month.

    Args:
        guesses: The tasks in the order that they are trained. Their `head` is set in place.
    Returns:
        A notice for each head that is shared.
    """
    groups: list[set[int]] = []
    heads = [n for n, guess in enumerate(guesses) if guess.trains_a_head]
    for pair in combinations(heads, 2):
        if _look_like_one_classifier(*(guesses[n] for n in pair)):
            linked = [group for group in groups if group.intersection(pair)]
            groups = [*(g for g in groups if g not in linked), set(pair).union(*linked)]
    notices = []
    for group in groups:
        members = [guesses[n] for n in sorted(group)]
        names = [guess.settings["name"] for guess in members]
        for guess in members:
            guess.settings["head"] = names[0]  # the name that the first task's head has anyway
            if guess.only_class is not None:
                guess.notices.pop()  # a single class is no error once the head has others
        notices.append(
            f"{format_names(names)}: these look like one classifier that is trained on more rows, "
            "so they share a head. If they are separate tasks, remove their `head`."
        )
    return notices


def _look_like_one_classifier(first: TaskGuess, second: TaskGuess) -> bool:
    """Return whether two tasks should share a classification head.

    They must have the same columns and label column, and either a class in common or names that
    differ only by a number or month.
    """
    classes = [set(map(label_key, guess.classes)) for guess in (first, second)]
    series = {_PERIOD.sub("", guess.settings["name"]) for guess in (first, second)}
    is_related = set.intersection(*classes) or len(series) == 1
    columns = [set(map(name_key, guess.columns)) for guess in (first, second)]
    labels = {name_key(guess.settings["label"]) for guess in (first, second)}
    return columns[0] == columns[1] and len(labels) == 1 and bool(is_related)


def _add_layout_and_sources(guess: TaskGuess, parts: Sequence[Part], has_template: bool) -> None:
    """Add the guessed layout and the `train` and `eval` sources to `guess`, in place.

    Raises `InputError` if the first part has no rows, or no known layout fits.
    """
    first = parts[0]
    settings = guess.settings
    columns = Columns.of(first.table)
    guess.columns = first.table.columns
    if not len(first.table):
        raise InputError(f"{first.table.origin}: there are no rows. Give a file that has some.")
    split_columns = [
        column for column in columns.all if column.name in first.options.get("where", {})
    ]
    layout = guess_layout(columns.without(*split_columns), has_template)
    if not layout:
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
        where = source.get("where", {}) | layout.where
        if where:
            source["where"] = where
    settings |= layout.settings
    guess.remarks |= layout.remarks


def _has_labels(part: Part, column: str) -> bool:
    """Return whether a split has any real label in `column`.

    Published test sets leave their labels out, or give -1 for each.
    """
    table = part.table.with_nested([column])
    if not table.matching(column):
        return False
    cells = table.column(column, "label")
    for name, values in part.options.get("where", {}).items():
        wanted = set(map(label_key, values))
        row_keys = table.read(name, "where", label_key)
        cells = [cell for cell, key in zip(cells, row_keys, strict=True) if key in wanted]
    return any(str(cell).strip() not in ("", "None", "-1", "?") for cell in cells)


def _load(guess: TaskGuess) -> TaskData:
    """Load a guessed task's rows, adding `skip_unlabelled` or `skip_empty` to it if needed."""
    while True:
        try:
            task = Document({}, origin=guess.settings["name"]).validate(TaskConfig, guess.settings)
            return load_task(task, data_seed=0, data_dir=None)
        except IncompleteRowsError as gaps:
            guess.settings[gaps.setting] = True
            guess.remarks[gaps.setting] = gaps.reason
