"""A folder's runs, grouped into the methods that a report compares."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from curlora.analysis.intervals import Estimate, estimate
from curlora.analysis.metrics import DEFINITIONS, run_metrics
from curlora.analysis.statistics import PairedStatistic, Runs, Trajectory, When, trajectories
from curlora.store.types import Records, TaskInfo

SHARES = ("accuracy", "exact_match", "f1")
"""The task metrics that lie between 0 and 1."""

_CHANGES = ("backward_transfer", "forgetting", "forward_transfer")
"""These are 0 by construction, not by chance, for a control whose tasks share no head."""


class Pick(BaseModel):
    family: str
    method: str
    metric: str
    dev_scores: dict[str, float | None]
    """By method. None for one that cannot be picked, as not all its runs finished."""


@dataclass(frozen=True, eq=False)
class MethodRuns:
    name: str
    runs: list[Trajectory]

    @cached_property
    def done(self) -> list[Trajectory]:
        return [run for run in self.runs if run.info.status == "done"]

    @property
    def shown(self) -> list[Trajectory]:
        """The runs behind the scores: the finished ones, or until there is one, the others."""
        return self.done or self.runs

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].info.settings

    @property
    def model(self) -> str | None:
        """Set only where folders with different models are compared."""
        return self.settings.get("model")

    @property
    def family(self) -> str:
        return self.runs[0].info.family or self.name

    @property
    def is_control(self) -> bool:
        return self.runs[0].is_control

    @property
    def is_joint(self) -> bool:
        return self.runs[0].is_joint


@dataclass(frozen=True)
class StageSequence:
    """The runs of one task order that trained the same stages, and so can share headings.

    An order has one sequence, and one more for each other way that a strategy staged its tasks.
    """

    order: int
    is_custom: bool
    runs: frozenset[Trajectory]
    reference: Trajectory
    methods: list[MethodRuns]

    def runs_of(self, method: MethodRuns) -> list[Trajectory]:
        return [run for run in method.shown if run in self.runs]


class Study:
    def __init__(self, records: Records) -> None:
        self.records, self.manifest = records, records.manifest
        self.tasks = {task.name: task for task in self.manifest.tasks}
        self.runs = trajectories(records)
        grouped = defaultdict(list)
        for run in self.runs:
            grouped[run.info.method].append(run)
        self.methods = [MethodRuns(name, runs) for name, runs in grouped.items()]
        self._joint = [method for method in self.methods if method.is_joint and method.done]
        self.run_metrics: dict[Trajectory, dict[str, PairedStatistic | None]] = {}
        for method in self.methods:
            ceiling = self._ceiling(method)
            self.run_metrics |= {run: run_metrics(run, ceiling) for run in method.runs}

    @cached_property
    def sequences(self) -> list[StageSequence]:
        """Sorted by task order and then by stages, with the standard stages first."""
        groups = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: (not run.is_joint, run.last)):
            groups[run.info.order, run.custom_stages].append(run)
        standard = [m for m in self.leading if not any(run.custom_stages for run in m.runs)]
        sequences = []
        for (order, stages), runs in sorted(groups.items()):
            # A standard method keeps its column in an order that it has no run of.
            names = {run.info.method for run in runs} | {m.name for m in standard if not stages}
            methods = [method for method in self.leading if method.name in names]
            sequences.append(StageSequence(order, bool(stages), frozenset(runs), runs[-1], methods))
        return sequences

    @cached_property
    def orders(self) -> dict[int, list[str]]:
        """The tasks of each task order, by its number."""
        tasks = {s.order: s.reference.info.tasks for s in reversed(self.sequences)}
        return dict(sorted(tasks.items()))

    @cached_property
    def sweeps(self) -> dict[str, list[MethodRuns]]:
        families = defaultdict(list)
        for method in self.methods:
            families[method.family].append(method)
        return {name: methods for name, methods in families.items() if len(methods) > 1}

    @cached_property
    def picks(self) -> list[Pick]:
        if not (metric := self.manifest.select):
            return []
        picks = (
            pick_best(family, {method.name: method.runs for method in methods}, metric)
            for family, methods in self.sweeps.items()
        )
        return [pick for pick in picks if pick]

    @cached_property
    def leading(self) -> list[MethodRuns]:
        """Every method, except the settings of a sweep that lost to its pick."""
        picked = {pick.family: pick.method for pick in self.picks}
        return [m for m in self.methods if picked.get(m.family, m.name) == m.name]

    @cached_property
    def metrics(self) -> dict[str, dict[str, Estimate | None]]:
        """By method, then metric."""
        return {
            method.name: {name: self._metric(method, name) for name in DEFINITIONS}
            for method in self.methods
        }

    @cached_property
    def scales(self) -> set[str]:
        """The scales of the trained tasks' scores."""
        trained = (task for task in self.tasks.values() if task.train)
        return {"share" if task.metric in SHARES else task.metric for task in trained}

    def is_share(self, task: str | None = None) -> bool:
        """Whether a task's score, or the mean over tasks, lies between 0 and 1."""
        return self.tasks[task].metric in SHARES if task else self.scales == {"share"}

    def controls(self, method: MethodRuns) -> list[MethodRuns]:
        return [m for m in self.leading if m.is_control and m.done and m.model == method.model]

    def _metric(self, method: MethodRuns, name: str) -> Estimate | None:
        found = estimate(method.done, lambda run: self.run_metrics[run][name])
        if found and name == "perplexity_ratio":
            return found.exp()
        if found and found.value == 0 and method.is_control and name in _CHANGES:
            return found.model_copy(update={"low": 0.0, "high": 0.0})
        if found and self.is_share():
            return found.as_share() if name.endswith("_score") else found.as_change_of_share()
        return found

    def _ceiling(self, method: MethodRuns) -> list[Trajectory]:
        """The finished runs of the joint method that is most like `method`."""

        def likeness(joint: MethodRuns) -> tuple[bool, int]:
            alike = [
                key for key, value in method.settings.items() if joint.settings.get(key) == value
            ]
            return "adapter" in alike, len(alike)

        candidates = [joint for joint in self._joint if joint.model == method.model]
        return max(candidates, key=likeness).done if candidates else []


def majority(task: TaskInfo) -> tuple[str, float] | None:
    """The commonest gold class and its share, for a task with fixed classes."""
    counts = task.eval.classes
    if not task.classes or not counts:
        return None
    label = max(counts, key=counts.__getitem__)
    return label, counts[label] / task.eval.rows


def pick_best(family: str, methods: dict[str, Runs], metric: str) -> Pick | None:
    """A tie goes to the setting that was listed first."""
    when: When = "learned" if metric == "learning_score" else "final"
    scores = {name: _dev_score(runs, when) for name, runs in methods.items()}
    known = {name: score for name, score in scores.items() if score is not None}
    if not known:
        return None
    best = max(known, key=known.__getitem__)
    return Pick(family=family, method=best, metric=metric, dev_scores=scores)


def _dev_score(runs: Runs, when: When) -> float | None:
    if any(run.info.status != "done" for run in runs):
        return None
    scores = [score for run in runs for score in _task_scores(run, when)]
    return fmean(scores) if scores else None


def _task_scores(run: Trajectory, when: When) -> list[float]:
    held_out = (run.evaluations[run.stage_number(when, t)].dev.get(t) for t in run.info.tasks)
    return [float(rows.scores.mean()) for rows in held_out if rows]
