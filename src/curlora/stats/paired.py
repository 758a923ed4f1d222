"""Turn one run's stored predictions into statistics that can be paired with other runs'.

Each statistic is, at least to first order, a sum of one term for each independent unit (a row, a
group of rows, or a perplexity window). The terms are kept, so any sum or difference of statistics
is paired by example. `intervals` turns them into confidence intervals.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Literal

import numpy as np

from curlora.config.tasks import TEXT_METRICS
from curlora.errors import InputError
from curlora.store.manifest import Manifest, Records
from curlora.store.measurements import Evaluation, Predictions, Windows
from curlora.store.run_records import BARE, RunRecord

RATIOS = ("perplexity_ratio", "short_perplexity_ratio")

PROPORTIONS = ("accuracy", *TEXT_METRICS)
"""The task metrics that lie between 0 and 1."""


When = int | Literal["learned", "final"]
"""A stage's number (0 is the untrained model), the stage that trained the task, or the last."""


@dataclass(frozen=True)
class ErrorTerms:
    """The sampling error that one task's rows, or one text's windows, add to a statistic.

    Args:
        examples_hash: Equal only for the same examples in the same order.
        terms: Each unit's centred contribution, of shape (units,). They sum to zero.
        flip_size: How far flipping one unit moves a right-or-wrong score; 0 for other scores.
        rows: How many rows, or tokens, the units hold.
    """

    examples_hash: int
    terms: np.ndarray
    flip_size: float = 0.0
    rows: int = 0


@dataclass(frozen=True)
class PairedStatistic:
    """A statistic of evaluation rows, with the error terms from which its variance is computed.

    Adding or subtracting two statistics combines their terms unit by unit, so the result is paired
    by example. That raises `InputError` if they were scored on different examples.

    Args:
        value: The statistic, such as a mean score.
        errors: The error terms of each task or text that contributes to it.
    """

    value: float
    errors: dict[str, ErrorTerms]

    def __add__(self, other: "PairedStatistic") -> "PairedStatistic":
        errors = self.errors | other.errors
        for source in self.errors.keys() & other.errors.keys():
            left, right = self.errors[source], other.errors[source]
            if left.examples_hash != right.examples_hash:
                raise InputError(
                    f"{source}: the runs were scored on different examples, so they cannot be "
                    "paired. Score them on the same ones."
                )
            flip_size = max(left.flip_size, right.flip_size)
            errors[source] = ErrorTerms(
                left.examples_hash, left.terms + right.terms, flip_size, left.rows
            )
        return PairedStatistic(self.value + other.value, errors)

    def __mul__(self, factor: float) -> "PairedStatistic":
        errors = {
            name: ErrorTerms(
                part.examples_hash, part.terms * factor, part.flip_size * abs(factor), part.rows
            )
            for name, part in self.errors.items()
        }
        return PairedStatistic(self.value * factor, errors)

    def __sub__(self, other: "PairedStatistic") -> "PairedStatistic":
        return self + other * -1


class Trajectory:
    """One run's task scores and log-perplexities at every stage, as paired statistics.

    A look-up returns None for anything that was not measured.
    Args:
        manifest: The tasks and texts of the run's folder.
        run: The run's stored record, finished or not.
    """

    def __init__(self, manifest: Manifest, run: RunRecord) -> None:
        self.record = run
        self.info = run.info
        self.evaluations: list[Evaluation] = [run.initial, *run.stages]
        self.last = len(run.stages)
        self.learned_at = {
            task: number for number, stage in enumerate(run.stages, 1) for task in stage.tasks
        }
        watched = [task.name for task in manifest.tasks if task.train is None]
        self.all_tasks = list(dict.fromkeys([*run.info.tasks, *watched]))
        self.texts = [text.name for text in manifest.texts]
        numbered = [(BARE, run.bare), *enumerate(self.evaluations)]
        self._scored: dict[tuple[str, int], ScoredRows] = {}
        self._log_perplexity: dict[tuple[str, int, bool], PairedStatistic] = {}
        for number, evaluation in numbered:
            for task in manifest.tasks:
                rows = evaluation.predictions.get(task.name)
                if rows:
                    self._scored[task.name, number] = ScoredRows(task.name, task.eval.digest, rows)
            for text in manifest.texts:
                whole = evaluation.windows.get(text.name)
                if not whole:
                    continue
                for is_short, windows in ((False, whole), (True, whole.short_context)):
                    if windows:
                        statistic = _log_perplexity(text.name, text.digest, windows)
                        self._log_perplexity[text.name, number, is_short] = statistic

    @property
    def is_joint(self) -> bool:
        """Whether all the tasks were trained at once, so that none was learned before another."""
        return self.info.traits.is_joint or (self.last == 1 and len(self.learned_at) > 1)

    @property
    def has_start(self) -> bool:
        """Whether stage 0 is the weights in the run's `start_from`, and not the base model."""
        return "start_from" in self.info.settings

    @property
    def custom_stages(self) -> tuple[tuple[str, ...], ...]:
        """The tasks of each stage, if the run reordered or grouped its tasks, and otherwise ().

        Joint training, which puts all tasks in one stage, does not count as grouping.
        """
        stages = tuple(tuple(stage.tasks) for stage in self.record.stages)
        trained = [task for stage in stages for task in stage]
        # An imported run names no strategy, so its single stage of all tasks counts as `joint`.
        by_user = self.info.settings.get("strategy") and not self.info.traits.is_joint
        is_grouped = any(len(stage) > 1 for stage in stages) and (by_user or not self.is_joint)
        is_reordered = trained != self.info.tasks[: len(trained)]
        return stages if is_grouped or is_reordered else ()

    def stage_number(self, when: When, task: str = "") -> int:
        """Return the number of the stage that `when` refers to.

        Args:
            when: A stage's number, "final" for the last stage, or "learned" for the stage that
                trained `task`.
            task: The task, for "learned". If the run has not trained it, the result is stage 0.
        """
        if when == "learned":
            return self.learned_at.get(task, 0)
        return self.last if when == "final" else when

    def stage_name(self, number: int) -> str:
        """Return a stage's name for reports: "untrained", its title, its tasks or "stage N"."""
        if number == 0:
            return "untrained"
        stage = self.record.stages[number - 1]
        return stage.title or " + ".join(stage.tasks) or f"stage {number}"

    def rows(self, task: str, when: When) -> "ScoredRows | None":
        """Return a task's scored predictions at the stage `when`, or None if it was not scored."""
        return self._scored.get((task, self.stage_number(when, task)))

    def score(self, task: str, when: When) -> PairedStatistic | None:
        """Return a task's mean score at the stage `when`, or None if it was not scored."""
        rows = self.rows(task, when)
        return rows.score if rows else None

    def log_perplexity(self, text: str, when: When, short: bool = False) -> PairedStatistic | None:
        """Return a text's log-perplexity at one stage, or None if it was not measured.

        Args:
            text: The perplexity text's name.
            when: The stage.
            short: Count only the first `SHORT_CONTEXT` tokens of each window.
        """
        return self._log_perplexity.get((text, self.stage_number(when), short))

    def earlier_stage(self, task: str, now: int) -> int:
        """Return the baseline stage with which a task's score at the stage `now` is compared.

        That is the stage that trained the task, if it came before `now`. Otherwise it is the first
        stage before `now` that scored the task, or 0 if none did.
        """
        if self.learned_at.get(task, now) < now:
            return self.learned_at[task]
        return next((number for number in range(now) if self.rows(task, number)), 0)


Runs = Sequence[Trajectory]
Measure = Callable[[Trajectory], PairedStatistic | None]
"""A function that returns one statistic of a run, or None if the run lacks it."""


class ScoredRows:
    """One task's predictions at one stage, and the statistics computed from them.

    Args:
        task: The task's name.
        digest: The digest of the task's evaluation split. Only equal splits can be paired.
        rows: The stored predictions.
    """

    def __init__(self, task: str, digest: str, rows: Predictions) -> None:
        self.rows = rows
        self._task = task
        self._digest = digest
        self._examples_hash = hash((digest, tuple(rows.examples), tuple(rows.groups or ())))
        self._units = np.unique(rows.groups, return_inverse=True)[1] if rows.groups else None
        self.score = self.mean(rows.scores)

    def mean(self, values: np.ndarray) -> PairedStatistic:
        """Return the mean of per-row `values`, of shape (rows,), as a paired statistic."""
        values = np.asarray(values, dtype=float)
        mean = values.mean()
        is_binary = bool(np.all((values == 0) | (values == 1)))
        return self._statistic(mean, (values - mean) / len(values), is_binary)

    def constant_score(self, label: str) -> PairedStatistic:
        """Return the accuracy of answering `label` on every row."""
        return self.mean(np.array([gold == label for gold in self.rows.gold]))

    @cached_property
    def by_class(self) -> dict[str, "ScoredRows"]:
        """The rows split by gold class. The mean score of a class's rows is its recall."""
        members = defaultdict(list)
        for index, label in enumerate(self.rows.gold):
            members[label].append(index)
        return {
            label: ScoredRows(self._task, self._digest, _subset(self.rows, indices))
            for label, indices in members.items()
        }

    def class_measures(self) -> dict[str, PairedStatistic]:
        """Return macro-F1 and balanced accuracy, over the classes that have gold rows."""
        codes = {label: code for code, label in enumerate(dict.fromkeys(self.rows.gold))}
        classes = len(codes)
        gold = np.array([codes[label] for label in self.rows.gold])
        answer = np.array([codes.get(label, classes) for label in self.rows.predictions])
        right = (gold == answer).astype(float)
        hits, support = np.bincount(gold, right), np.bincount(gold)
        mentions = support + np.bincount(answer, minlength=classes)[:classes]
        recall, f1 = hits / support, 2 * hits / mentions
        # Neither is a mean over rows, so the terms are first derivatives (the delta method).
        cost = np.append(f1 / mentions, 0)
        f1_terms = 2 * right / mentions[gold] - cost[gold] - cost[answer]
        recall_terms = (right - recall[gold]) / support[gold]
        return {
            "macro_f1": self._statistic(f1.mean(), f1_terms / classes, True),
            "balanced_accuracy": self._statistic(recall.mean(), recall_terms / classes, True),
        }

    def _statistic(self, value: float, terms: np.ndarray, is_binary: bool) -> PairedStatistic:
        """Return a `PairedStatistic` from a value and its per-row error terms.

        If the rows have groups, the terms are summed within each group. `is_binary` says whether
        each row is either right or wrong, which gives the statistic a `flip_size`.
        """
        if self._units is not None:  # Rows of one group are not independent.
            terms = np.bincount(self._units, terms)
        flip_size = 1 / len(terms) if is_binary else 0.0
        error = ErrorTerms(self._examples_hash, terms, flip_size, len(self.rows.gold))
        return PairedStatistic(float(value), {self._task: error})


def trajectories(records: Records) -> list[Trajectory]:
    """Return a trajectory for each run of a folder, whatever its status."""
    return [Trajectory(records.manifest, run) for run in records.runs]


def runs_by_stage(runs: Runs) -> list[tuple[tuple[int, int, str], list[Trajectory]]]:
    """Group runs by the stages that they reached, including stage 0.

    Returns:
        Sorted pairs of (task order, stage number, stage name) and the runs that have that stage.
    """
    # The name is in the key so that only stages that trained the same tasks are averaged.
    groups = defaultdict(list)
    for run in runs:
        for stage in range(run.last + 1):
            groups[run.info.order, stage, run.stage_name(stage)].append(run)
    return sorted(groups.items())


def mean_of(statistics: Sequence[PairedStatistic]) -> PairedStatistic:
    """Return the mean of paired statistics, such as several tasks' scores or several runs'."""
    total = reduce(add, statistics)
    count = len(statistics)
    errors = {}
    for source, part in total.errors.items():
        repeats = sum(source in statistic.errors for statistic in statistics)
        flip_size = part.flip_size * repeats / count
        errors[source] = ErrorTerms(part.examples_hash, part.terms / count, flip_size, part.rows)
    return PairedStatistic(total.value / count, errors)


def minus(first: PairedStatistic | None, second: PairedStatistic | None) -> PairedStatistic | None:
    """Return first - second, or None if either is missing."""
    return first - second if first and second else None


def _subset(rows: Predictions, indices: list[int]) -> Predictions:
    """Return the predictions at `indices`, without probabilities or further measures."""

    def pick(values: list[str]) -> list[str]:
        return [values[index] for index in indices]

    examples, answers, gold = map(pick, (rows.examples, rows.predictions, rows.gold))
    return Predictions(
        examples, answers, gold, rows.scores[indices], rows.groups and pick(rows.groups)
    )


def _log_perplexity(text: str, digest: str, windows: Windows) -> PairedStatistic:
    """Return a text's log-perplexity: the mean negative log-probability per token, not window."""
    return per_token(f"perplexity of {text}", digest, -windows.log_likelihood, windows.tokens)


def per_token(source: str, digest: str, sums: np.ndarray, tokens: np.ndarray) -> PairedStatistic:
    """Return a mean per token as a paired statistic, from sums over windows or prompts.

    Args:
        source: The name under which the error terms are kept.
        digest: Identifies the text, so that only statistics of the same tokens can be paired.
        sums: The sum over the tokens of each window or prompt. These are the independent units.
        tokens: The number of tokens in each window or prompt.
    """
    mean = sums.astype(float).sum() / tokens.sum()
    terms = (sums.astype(float) - mean * tokens) / tokens.sum()
    error = ErrorTerms(hash((digest, tuple(tokens.tolist()))), terms, rows=int(tokens.sum()))
    return PairedStatistic(float(mean), {source: error})


def was_overanswered(run: Trajectory, task: str, name: str, now: int) -> bool:
    """Return whether training a task raised the F1 of one of its classes.

    If the class's recall fell all the same, the model was predicting that class too often before
    training, and the fall is not a loss. The result is False unless the baseline stage (see
    `Trajectory.earlier_stage`) is before the task's training, and the task is trained by `now`.

    Args:
        run: The run.
        task: The task's name.
        name: The class.
        now: The stage that is compared with the baseline stage.
    """

    def f1(stage: int) -> float:
        found = run.rows(task, stage)
        pairs = [*zip(found.rows.gold, found.rows.predictions, strict=True)] if found else []
        return pairs.count((name, name)) / max(1, sum(pair.count(name) for pair in pairs))

    earlier = run.earlier_stage(task, now)
    return earlier < run.learned_at.get(task, 0) <= now and f1(now) > f1(earlier)


def count_changed_rows(before: np.ndarray, after: np.ndarray) -> tuple[int, int]:
    """Return how many rows' scores fell from `before` to `after`, and how many rose.

    Differences of up to 1e-6 are ignored as rounding.
    """
    return int((after < before - 1e-6).sum()), int((after > before + 1e-6).sum())
