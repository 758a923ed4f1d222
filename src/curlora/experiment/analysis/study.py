"""Group a folder's runs into the methods, sweeps and stage sequences that a report compares."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from curlora.experiment.analysis.metrics import DEFINITIONS, run_metrics
from curlora.stats.intervals import Estimate, by_seed, estimate_proportion, estimate_sum
from curlora.stats.paired import (
    PROPORTIONS,
    RATIOS,
    PairedStatistic,
    Runs,
    Trajectory,
    When,
    trajectories,
)
from curlora.store.manifest import Records

_CHANGES = ("backward_transfer", "forgetting", "forward_transfer")


class Pick(BaseModel):
    """The best setting of one sweep, chosen on held-out training rows.

    Args:
        family: The sweep's name.
        method: The setting that was chosen.
        metric: The metric that chose it, from the experiment's `select`.
        dev_scores: That metric by method; None for one whose runs did not all finish.
    """

    family: str
    method: str
    metric: str
    dev_scores: dict[str, float | None]


class MethodRuns:
    """One method's runs, over all seeds and task orders.

    `done` holds the finished runs, and `shown` the runs whose scores a report shows.
    """

    def __init__(self, runs: list[Trajectory]) -> None:
        info = runs[0].info
        self.runs = runs
        self.settings = info.settings
        self.name = info.method
        self.family = info.family or info.method
        self.model = info.settings.get("model")  # set only when several models are compared
        self.is_control = info.traits.is_control
        self.is_joint = runs[0].is_joint
        self.done = [run for run in runs if run.info.status == "done"]
        self.shown = self.done or runs  # Until a run finishes, show the stages reached so far.


@dataclass(frozen=True)
class StageSequence:
    """The runs of one task order that trained the same stages, and so can share headings.

    Args:
        order: The task order's number.
        is_custom: Whether a strategy reordered or grouped the order's tasks.
        runs: The runs, of every method and status.
        reference: The run with the most stages, which names them.
        methods: The methods that get a column in this sequence's tables.
    """

    order: int
    is_custom: bool
    runs: frozenset[Trajectory]
    reference: Trajectory
    methods: list[MethodRuns]

    def runs_of(self, method: MethodRuns) -> list[Trajectory]:
        """Return the runs of `method` that belong to this sequence and are shown in reports."""
        return [run for run in method.shown if run in self.runs]


class Study:
    """A set of runs, with the metrics of each run and of each method.

    Args:
        records: The contents of one run folder, or of several merged ones.
    """

    def __init__(self, records: Records) -> None:
        self.records = records
        self.manifest = records.manifest
        self.tasks = {task.name: task for task in self.manifest.tasks}
        trained = (task.metric for task in self.manifest.tasks if task.train)
        self.scales = {"proportion" if metric in PROPORTIONS else metric for metric in trained}
        self.runs = trajectories(records)
        grouped = defaultdict(list)
        for run in self.runs:
            grouped[run.info.method].append(run)
        self.methods = [MethodRuns(runs) for runs in grouped.values()]
        self.run_metrics: dict[Trajectory, dict[str, PairedStatistic | None]] = {}
        for method in self.methods:
            joint = self._closest_joint_runs(method)
            self.run_metrics |= {run: run_metrics(run, joint) for run in method.runs}

    @cached_property
    def sequences(self) -> list[StageSequence]:
        """The distinct sequences of stages, by task order, with an order's standard one first."""
        groups = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: (not run.is_joint, run.last)):
            # Checkpoints from elsewhere are headed by their titles, which differ between folders.
            titles = tuple((stage.title,) for stage in run.record.stages if stage.title)
            groups[run.info.order, titles or run.custom_stages].append(run)
        custom = {run.info.method for (_, stages), runs in groups.items() if stages for run in runs}
        standard = [m for m in self.main_methods if m.name not in custom]
        sequences = []
        for (order, stages), runs in sorted(groups.items()):
            names = {run.info.method for run in runs}
            # A standard method keeps its column even in an order that it has no run of.
            if not stages:
                names |= {method.name for method in standard}
            methods = [method for method in self.main_methods if method.name in names]
            sequences.append(StageSequence(order, bool(stages), frozenset(runs), runs[-1], methods))
        return sequences

    @cached_property
    def orders(self) -> dict[int, list[str]]:
        """The tasks of each task order, by its number."""
        tasks = {s.order: s.reference.info.tasks for s in reversed(self.sequences)}
        return dict(sorted(tasks.items()))

    @cached_property
    def sweeps(self) -> dict[str, list[MethodRuns]]:
        """The methods of each hyperparameter sweep that has several, by the sweep's name."""
        families = defaultdict(list)
        for method in self.methods:
            families[method.family].append(method)
        return {name: methods for name, methods in families.items() if len(methods) > 1}

    @cached_property
    def picks(self) -> list[Pick]:
        """Each sweep's best setting on held-out rows, if `select` is set. The first wins a tie."""
        metric = self.manifest.select
        if not metric:
            return []
        picks = []
        for family, methods in self.sweeps.items():
            scores = {method.name: _dev_score(method.runs, metric) for method in methods}
            known = {name: score for name, score in scores.items() if score is not None}
            if known:
                best = max(known, key=known.__getitem__)
                picks.append(Pick(family=family, method=best, metric=metric, dev_scores=scores))
        return picks

    @cached_property
    def main_methods(self) -> list[MethodRuns]:
        """The methods that reports show: all except a sweep's settings that lost to its pick."""
        picked = {pick.family: pick.method for pick in self.picks}
        return [m for m in self.methods if picked.get(m.family, m.name) == m.name]

    @cached_property
    def metrics(self) -> dict[str, dict[str, Estimate | None]]:
        """The mean of each metric over finished runs, by method and then metric."""
        return {
            m.name: {name: self._estimate_metric(m, name) for name in DEFINITIONS}
            for m in self.methods
        }

    def is_proportion(self, task: str | None = None) -> bool:
        """Return whether a task's score (by default the mean over tasks) lies between 0 and 1."""
        if task is None:
            return self.scales == {"proportion"}
        return task in self.tasks and self.tasks[task].metric in PROPORTIONS

    def is_trained_here(self, method: MethodRuns) -> bool:
        """Return whether curlora trained a method, as opposed to scoring another tool's output."""
        return not (self.manifest.is_imported or method.runs[0].info.traits.is_external)

    def _estimate_metric(self, method: MethodRuns, name: str) -> Estimate | None:
        """Return the mean of a metric over a method's finished runs, or None if undefined."""
        statistics = by_seed(method.done, lambda run: self.run_metrics[run][name])
        is_share = name.endswith("_score") and self.is_proportion()
        if is_share and any(len(each.errors) == 1 for each in statistics.values()):
            return estimate_proportion(statistics)
        found = estimate_sum([statistics]) if statistics else None
        if found and name in RATIOS:
            return found.exp()
        # For a control whose tasks share no head, these are 0 by construction and not by chance.
        if found and found.value == 0 and method.is_control and name in _CHANGES:
            return found.model_copy(update={"low": 0.0, "high": 0.0})
        if found and self.is_proportion():
            return found.clip(0.0 if is_share else -1.0, 1.0)
        return found

    def _closest_joint_runs(self, method: MethodRuns) -> list[Trajectory]:
        """Return the finished runs of the joint method whose settings are most like `method`'s."""

        def similarity(joint: MethodRuns) -> tuple[bool, int]:
            alike = [k for k, value in method.settings.items() if joint.settings.get(k) == value]
            return "adapter" in alike, len(alike)

        candidates = [m for m in self.methods if m.is_joint and m.done and m.model == method.model]
        return max(candidates, key=similarity).done if candidates else []


def _dev_score(runs: Runs, metric: str) -> float | None:
    """Return the mean score on held-out training rows, over the runs and their tasks.

    Scores are taken just after each task's training if `metric` is "learning_score", and otherwise
    at the end. The result is None if a run did not finish, or there are no such scores.
    """
    if any(run.info.status != "done" for run in runs):
        return None
    when: When = "learned" if metric == "learning_score" else "final"
    scores = []
    for run in runs:
        for task in run.info.tasks:
            rows = run.evaluations[run.stage_number(when, task)].dev.get(task)
            if rows:
                scores.append(float(rows.scores.mean()))
    return fmean(scores) if scores else None
