"""A number from one run, together with how much it owes to each example.

Every statistic here is, at least to first order, a sum over independent units (rows, groups of
rows, or windows). Keeping each unit's term makes any sum or difference of readings paired.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal

import numpy as np

from curlora.errors import InputError
from curlora.store.types import Evaluation, Manifest, Predictions, Records, RunRecord, Windows


@dataclass(frozen=True)
class Noise:
    """What one task's rows, or one text's windows, add to a reading's error."""

    identity: int
    """Equal only for the same examples in the same order."""
    terms: np.ndarray
    """One for each independent unit. They sum to zero."""
    grain: float = 0.0
    """How far one unit's flipping would move a right-or-wrong score; 0 for any other."""


@dataclass(frozen=True)
class PairedStatistic:
    value: float
    noise: dict[str, Noise]

    def __add__(self, other: "PairedStatistic") -> "PairedStatistic":
        noise = self.noise | other.noise
        for source in self.noise.keys() & other.noise.keys():
            mine, theirs = self.noise[source], other.noise[source]
            if mine.identity != theirs.identity:
                raise InputError(
                    f"{source}: the runs were scored on different examples, so they cannot be "
                    "paired. Score them on the same ones."
                )
            grain = max(mine.grain, theirs.grain)
            noise[source] = Noise(mine.identity, mine.terms + theirs.terms, grain)
        return PairedStatistic(self.value + other.value, noise)

    def __mul__(self, factor: float) -> "PairedStatistic":
        noise = {
            source: Noise(part.identity, part.terms * factor, part.grain * abs(factor))
            for source, part in self.noise.items()
        }
        return PairedStatistic(self.value * factor, noise)

    def __sub__(self, other: "PairedStatistic") -> "PairedStatistic":
        return self + other * -1


def mean_of(readings: Sequence[PairedStatistic]) -> PairedStatistic:
    """The mean of readings of one kind: of several tasks, or of one task in several runs."""
    total = reduce(add, readings)
    noise = {}
    for source, part in total.noise.items():
        repeats = sum(source in reading.noise for reading in readings)
        grain = part.grain * repeats / len(readings)
        noise[source] = Noise(part.identity, part.terms / len(readings), grain)
    return PairedStatistic(total.value / len(readings), noise)


def minus(first: PairedStatistic | None, second: PairedStatistic | None) -> PairedStatistic | None:
    return first - second if first and second else None


class ScoredRows:
    """The readings of one task at one stage."""

    def __init__(self, task: str, digest: str, rows: Predictions) -> None:
        self.rows = rows
        self._task = task
        self._identity = hash((digest, tuple(rows.examples), tuple(rows.groups or ())))
        self._units = np.unique(rows.groups, return_inverse=True)[1] if rows.groups else None
        self.score = self.mean(rows.scores)

    def mean(self, values: np.ndarray) -> PairedStatistic:
        values = np.asarray(values, dtype=float)
        mean = values.mean()
        is_binary = bool(np.all((values == 0) | (values == 1)))
        return self._reading(mean, (values - mean) / len(values), is_binary)

    def always_answering(self, label: str) -> PairedStatistic:
        return self.mean(np.array([gold == label for gold in self.rows.gold]))

    def class_measures(self) -> dict[str, PairedStatistic]:
        """Macro-F1 and balanced accuracy, over the classes that have gold rows.

        Their terms are first derivatives (the delta method).
        """
        codes = {label: code for code, label in enumerate(dict.fromkeys(self.rows.gold))}
        classes = len(codes)
        gold = np.array([codes[label] for label in self.rows.gold])
        answer = np.array([codes.get(label, classes) for label in self.rows.predictions])
        right = (gold == answer).astype(float)
        hits, support = np.bincount(gold, right), np.bincount(gold)
        mentions = support + np.bincount(answer, minlength=classes)[:classes]
        recall, f1 = hits / support, 2 * hits / mentions
        cost = np.append(f1 / mentions, 0)
        f1_terms = 2 * right / mentions[gold] - cost[gold] - cost[answer]
        recall_terms = (right - recall[gold]) / support[gold]
        return {
            "macro_f1": self._reading(f1.mean(), f1_terms / classes, True),
            "balanced_accuracy": self._reading(recall.mean(), recall_terms / classes, True),
        }

    def _reading(self, value: float, terms: np.ndarray, is_binary: bool) -> PairedStatistic:
        if self._units is not None:
            terms = np.bincount(self._units, terms)
        noise = Noise(self._identity, terms, is_binary / len(terms))
        return PairedStatistic(float(value), {self._task: noise})


def log_perplexity(text: str, digest: str, windows: Windows) -> PairedStatistic:
    """The mean over tokens, never over windows, of the negative log-probability."""
    losses, tokens = -windows.log_likelihood.astype(float), windows.tokens
    mean = losses.sum() / tokens.sum()
    noise = Noise(hash((digest, tuple(tokens.tolist()))), (losses - mean * tokens) / tokens.sum())
    return PairedStatistic(float(mean), {f"perplexity of {text}": noise})


When = int | Literal["learned", "final"]
"""A stage's number (0 is the untrained model), the stage that trained the task, or the last."""


class Trajectory:
    def __init__(self, manifest: Manifest, run: RunRecord) -> None:
        self.record, self.info = run, run.info
        self.evaluations: list[Evaluation] = [run.initial, *run.stages]
        self.last = len(run.stages)
        self.learned_at = {
            task: number for number, stage in enumerate(run.stages, 1) for task in stage.tasks
        }
        watched = [task.name for task in manifest.tasks if task.train is None]
        self.columns = list(dict.fromkeys([*run.info.tasks, *watched]))
        self.texts = [text.name for text in manifest.texts]
        self._scored = {
            (task.name, number): ScoredRows(task.name, task.eval.digest, rows)
            for number, evaluation in enumerate(self.evaluations)
            for task in manifest.tasks
            if (rows := evaluation.predictions.get(task.name))
        }
        self._log_perplexity = {
            (text.name, number): log_perplexity(text.name, text.digest, windows)
            for number, evaluation in enumerate(self.evaluations)
            for text in manifest.texts
            if (windows := evaluation.windows.get(text.name))
        }

    @property
    def is_control(self) -> bool:
        return self.info.traits.is_control

    @property
    def is_joint(self) -> bool:
        """Whether all the tasks were trained at once, so that none was learned before another."""
        return self.info.traits.is_joint or (self.last == 1 and len(self.learned_at) > 1)

    @property
    def custom_stages(self) -> tuple[tuple[str, ...], ...]:
        """Each stage's tasks if they were reordered or grouped, other than by `joint`; else ()."""
        stages = tuple(tuple(stage.tasks) for stage in self.record.stages)
        trained = [task for stage in stages for task in stage]
        # An imported run names no strategy, so there one stage of all tasks stands for `joint`.
        by_user = self.info.settings.get("strategy") and not self.info.traits.is_joint
        is_grouped = any(len(stage) > 1 for stage in stages) and (by_user or not self.is_joint)
        return stages if is_grouped or trained != self.info.tasks[: len(trained)] else ()

    def stage_number(self, when: When, task: str = "") -> int:
        if when == "learned":
            return self.learned_at.get(task, 0)
        return self.last if when == "final" else when

    def stage_name(self, number: int) -> str:
        if number == 0:
            return "untrained"
        stage = self.record.stages[number - 1]
        return stage.title or " + ".join(stage.tasks) or f"stage {number}"

    def rows(self, task: str, when: When) -> ScoredRows | None:
        return self._scored.get((task, self.stage_number(when, task)))

    def score(self, task: str, when: When) -> PairedStatistic | None:
        rows = self.rows(task, when)
        return rows.score if rows else None

    def log_perplexity(self, text: str, when: When) -> PairedStatistic | None:
        return self._log_perplexity.get((text, self.stage_number(when)))


Runs = Sequence[Trajectory]


def trajectories(records: Records) -> list[Trajectory]:
    """A folder's runs, whatever their status."""
    return [Trajectory(records.manifest, run) for run in records.runs]
