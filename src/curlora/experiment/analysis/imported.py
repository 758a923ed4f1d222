"""Convert another tool's table of predictions to the records that a run folder would hold."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from curlora.config.specs import is_control
from curlora.data.tables import Table
from curlora.errors import InputError
from curlora.experiment.analysis.prediction_rows import (
    Answer,
    RunKey,
    StageRows,
    Timeline,
    group_rows,
)
from curlora.findings.rows import evaluation_findings
from curlora.hashing import digest
from curlora.store.finding_records import Finding
from curlora.store.manifest import Manifest, Records, SplitInfo, TaskInfo, TextInfo
from curlora.store.measurements import Evaluation, Predictions, Windows
from curlora.store.run_records import RunInfo, RunRecord, Stage

_FROM_ZERO = (
    "Stage 0 is read as the end of the first task's training. If it is the untrained model, call "
    'it "initial".'
)


def records_from_table(table: Table) -> Records:
    """Validate a table of predictions and build its records.

    Args:
        table: One row for each prediction or log-probability, as in docs/evaluate.md.
    Returns:
        The records, with findings about the evaluation rows. A faulty table raises `InputError`.
    """
    runs = group_rows(table)
    examples = _Examples(table)
    for key, stages in runs.items():
        for name, rows in stages.items():
            examples.add(rows, f"{key}, stage {name}")
    if not examples.tasks:
        raise InputError(
            f"{table.origin}: there are only log-probabilities. Add predictions, or use "
            "`curlora.compute_perplexity`."
        )
    timelines = {
        key: Timeline.infer(stages, list(examples.tasks), f"{table.origin} ({key})")
        for key, stages in runs.items()
    }
    trained = {task for line in timelines.values() for task in line.tasks}
    _refuse_mixed_orders(table, timelines)
    tasks = [examples.task_info(name, name in trained) for name in examples.tasks]
    records = [_run_record(key, line, trained) for key, line in timelines.items()]
    notes = list(table.notices)
    if any(line.counted_from_zero for line in timelines.values()):
        notes.append(_FROM_ZERO)
    manifest = Manifest(
        name=PurePath(table.origin).name,
        note=" ".join(notes) or None,
        tasks=tasks,
        texts=[
            TextInfo(name=name, digest=digest(sizes), scored_tokens=sum(sizes.values()))
            for name, sizes in examples.texts.items()
        ],
        runs=[run.info.id for run in records],
        findings=[found for task in tasks for found in examples.findings(task)],
    )
    return Records(manifest, records)


class _Examples:
    """Collects each task's examples and each text's windows, which every stage must share."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.tasks: dict[str, dict[str, Answer]] = {}
        self.texts: dict[str, dict[str, int]] = {}
        self._answers_given: dict[str, set[str]] = {}

    def add(self, rows: StageRows, place: str) -> None:
        """Record one stage's examples and windows. Raise `InputError` if other stages' differ.

        Args:
            rows: The stage's rows.
            place: The run and the stage, for error messages.
        """
        for task, answers in rows.answers.items():
            self._require_same_examples(task, answers, place)
            given = self._answers_given.setdefault(task, set())
            given.update(answer.prediction for answer in answers.values())
        for text, windows in rows.log_probs.items():
            sizes = {window: len(values) for window, values in windows.items()}
            if self.texts.setdefault(text, sizes) != sizes:
                raise InputError(
                    f"{self._table.origin}: {text} has other windows or token counts for {place} "
                    "than before. Measure every run and stage on the same tokens."
                )

    def _require_same_examples(self, task: str, answers: dict[str, Answer], place: str) -> None:
        """Raise `InputError` unless a task's examples match those of its first scored stage.

        The ids, gold answers and groups must be the same, and either all rows or none must have a
        score. The first call for a task records its examples.
        """
        known = self.tasks.setdefault(task, answers)
        unshared = sorted(known.keys() ^ answers.keys())
        if unshared:
            raise InputError(
                f"{self._table.origin}: {task} was scored on different examples for {place} than "
                f'before ({len(unshared):,} differ, such as "{unshared[0]}"), so they cannot be '
                "paired. Score every run and stage on the same ones."
            )
        has_scores = next(iter(known.values())).score is not None
        for example, answer in answers.items():
            first = known[example]
            if (answer.gold, answer.group) != (first.gold, first.group):
                raise InputError(
                    f'{self._table.where(answer.row)}: example "{example}" of {task} has another '
                    f"gold answer or group than at {self._table.where(first.row)}. Give each "
                    "example an id of its own."
                )
            if (answer.score is not None) != has_scores:
                raise InputError(
                    f"{self._table.where(answer.row)}: only some rows of {task} have a score. "
                    "Give one in all of them, or in none."
                )

    def findings(self, task: TaskInfo) -> Iterator[Finding]:
        """Yield findings if a task's evaluation rows have only one class, or are too few."""
        groups = set(_groups(self.tasks[task.name]) or ())
        split = task.eval
        is_share = task.metric == "accuracy"
        return evaluation_findings(task.name, split.rows, split.classes, len(groups), is_share)

    def task_info(self, name: str, is_trained: bool) -> TaskInfo:
        """Return the manifest's entry for the task `name`, inferring its metric and its classes.

        The gold answers count as classes, unless the rows have scores or the answers look like free
        text. Raise `InputError` if the predictions are spelled so that none matches a class.
        """
        answers = self.tasks[name]
        given = self._answers_given[name]
        counts = Counter(answer.gold for answer in answers.values())
        has_scores = next(iter(answers.values())).score is not None
        is_free_text = len(counts) > max(20, len(answers) / 2)
        classes = {} if has_scores or is_free_text else dict(sorted(counts.items()))
        if len(classes) > 1 and len(given) > 1 and given.isdisjoint(classes):
            raise InputError(
                f'{self._table.origin}: the predictions for {name} are like "{max(given)}" and the '
                f'gold answers like "{max(classes)}", so none matches. Spell both the same way.'
            )
        rows = digest(sorted((example, answer.gold) for example, answer in answers.items()))
        return TaskInfo(
            name=name,
            format="imported",
            metric="score" if has_scores else "accuracy",
            classes=list(classes),
            train=SplitInfo(rows=0, classes={}, digest="") if is_trained else None,
            eval=SplitInfo(rows=len(answers), classes=classes, digest=rows),
        )


def _refuse_mixed_orders(table: Table, timelines: dict[RunKey, Timeline]) -> None:
    """Raise if two sequential runs with the same `order` train the tasks in different orders."""
    longest: dict[int, tuple[RunKey, list[str]]] = {}
    for key, line in sorted(timelines.items(), key=lambda item: -len(item[1].stages)):
        other, tasks = longest.setdefault(key.order, (key, line.tasks))
        is_joint = len(line.stages) == 1 and len(line.tasks) > 1
        if not is_joint and line.tasks != tasks[: len(line.tasks)]:
            raise InputError(
                f"{table.origin}: ({key}) trains {', '.join(line.tasks)}, and ({other}) trains "
                f'{", ".join(tasks)}. Give each task order its own number in the column "order".'
            )


def _run_record(key: RunKey, line: Timeline, all_trained: set[str]) -> RunRecord:
    """Return the `RunRecord` of an imported run.

    The run is marked unfinished unless its stages train every task in `all_trained`.
    """
    stages = [Stage(**vars(_to_evaluation(rows)), tasks=tasks) for tasks, rows in line.stages]
    missing = ", ".join(sorted(all_trained - set(line.tasks)))
    info = RunInfo(
        id=f"{key.method}-seed{key.seed}" + (f"-order{key.order}" if key.order else ""),
        **key._asdict(),
        tasks=line.tasks,
        settings={"adapter": key.method} if is_control(key.method) else {},
        status="unfinished" if missing else "done",
        problem=f"no stage trains {missing}" if missing else None,
    )
    return RunRecord(info, _to_evaluation(line.initial), stages)


def _to_evaluation(rows: StageRows) -> Evaluation:
    """Convert one stage's imported predictions and log-probabilities to an `Evaluation`."""
    windows = {}
    for text, by_window in rows.log_probs.items():
        values = [by_window[window] for window in sorted(by_window)]
        windows[text] = Windows(np.array([*map(sum, values)]), np.array([*map(len, values)]))
    return Evaluation(
        {task: _to_predictions(found) for task, found in rows.answers.items()}, windows
    )


def _to_predictions(answers: dict[str, Answer]) -> Predictions:
    """Convert a task's imported answers to `Predictions`, sorted by example id.

    A row without a score gets 1 if its prediction equals its gold answer, and otherwise 0.
    """
    answers = dict(sorted(answers.items()))
    scores = [a.prediction == a.gold if a.score is None else a.score for a in answers.values()]
    return Predictions(
        examples=list(answers),
        predictions=[answer.prediction for answer in answers.values()],
        gold=[answer.gold for answer in answers.values()],
        scores=np.array(scores, dtype=float),
        groups=_groups(answers),
    )


def _groups(answers: dict[str, Answer]) -> list[str] | None:
    """Return each row's group, or None if no row has one. A row without one is its own group."""
    if not any(answer.group for answer in answers.values()):
        return None
    return [f"group {a.group}" if a.group else f"row {name}" for name, a in answers.items()]
