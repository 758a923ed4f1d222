"""Records with known contents, made without a model."""

import math

import numpy as np

from curlora.experiment.analysis.results import summarise
from curlora.experiment.analysis.study import Study
from curlora.hashing import digest
from curlora.store.files import write_columns, write_predictions, write_record, write_windows
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, ModelInfo, Records, SplitInfo, TaskInfo, TextInfo
from curlora.store.measurements import EvalItem, Evaluation, Predictions, Windows
from curlora.store.run_records import PlannedStage, RunInfo, RunRecord, Stage, StageInfo

ROWS = 200
CLASSES = ["no", "yes"]


def answers(right, groups=None):
    """Gold alternates between the classes. `right` is a mask, or the share of first rows."""
    if np.isscalar(right):
        right = np.arange(ROWS) < round(right * ROWS)
    gold = np.arange(len(right)) % 2
    return Predictions(
        examples=[str(row) for row in range(len(right))],
        predictions=np.take(CLASSES, np.where(right, gold, 1 - gold)).tolist(),
        gold=np.take(CLASSES, gold).tolist(),
        scores=np.asarray(right, dtype=float),
        groups=groups,
    )


def windows(perplexity, count=16):
    """Windows of 100 tokens that vary a little around exactly `perplexity`."""
    loss = math.log(perplexity) * (1 + np.linspace(-0.05, 0.05, count) * (count > 1))
    return Windows(-100 * loss, np.full(count, 100))


def make_run(method, matrix, *, tasks=None, perplexity=None, initial=None, trains=None, **info):
    """`matrix` has a mapping for each stage, from a task to its `answers` or their argument.

    Unless `trains` says otherwise, stage i trains the i-th of `tasks`.
    """

    def scored(row):
        return {t: v if isinstance(v, Predictions) else answers(v) for t, v in row.items()}

    tasks = list(matrix[-1]) if tasks is None else tasks
    adapter = method.partition("-")[0]
    is_control = adapter in ("frozen", "probe")
    stages = []
    for number, (row, trained) in enumerate(
        zip(matrix, trains or [[task] for task in tasks], strict=True), start=1
    ):
        stage = Stage(scored(row), tasks=trained)
        if row and trained:
            stage.info = StageInfo(
                key="k",
                train_seconds=60,
                train_tokens=1000,
                adapter_parameters=0 if is_control else 512,
                update_size=None if is_control else 0.01 * number * len(method),
            )
            losses = 0.2 + np.exp(-np.arange(120) / (8 * len(method)))
            stage.steps = {"task": np.resize(trained, 120).astype(object), "loss": losses}
        stages.append(stage)
    before = Evaluation(scored(initial or {}))
    if perplexity:
        before.windows["prose"], stages[-1].windows["prose"] = map(windows, perplexity)
    info = {"seed": 0, "order": 0, "status": "done", "settings": {"adapter": adapter}} | info
    run_id = f"run-{digest(method)[:8]}-{info['seed']}-{info['order']}"
    return RunRecord(RunInfo(id=run_id, method=method, tasks=tasks, **info), before, stages)


def two_tasks(method, learned=0.9, kept=0.9, **more):
    """Task a is learned and then ends at `kept`; task b is learned equally well."""
    return make_run(method, [{"a": learned}, {"a": kept, "b": learned}], **more)


def make_records(runs, *, metrics=None, **manifest):
    """A task that no run trains is evaluation-only; one named in `metrics` has no classes."""
    trained = {task for run in runs for task in run.info.tasks}
    scored = {
        name: rows
        for run in runs
        for evaluation in (*run.stages, run.initial)
        for name, rows in evaluation.predictions.items()
    }
    tasks = []
    for name, rows in scored.items():
        metric = (metrics or {}).get(name)
        counts = {} if metric else {label: rows.gold.count(label) for label in sorted({*rows.gold})}
        split = SplitInfo(rows=len(rows.gold), classes=counts, digest=digest(name, len(rows.gold)))
        tasks.append(
            TaskInfo(
                name=name,
                metric=metric or "accuracy",
                classes=list(counts),
                train=split if name in trained else None,
                eval=split,
                scoring_version=2,
            )
        )
    text = TextInfo(name="prose", digest="d", window=100, stride=100, scored_tokens=1600)
    defaults = {
        "name": "synthetic",
        "model": ModelInfo(name="tiny", revision="0123456789abcdef", dtype="float32"),
        "texts": [text] if any(run.initial.windows for run in runs) else [],
        "runs": [run.info.id for run in runs],
    }
    return Records(Manifest(tasks=tasks, **defaults | manifest), runs)


def results(*runs, **manifest):
    return summarise(Study(make_records(runs, **manifest)))


def write_folder(path, records):
    folder = RunFolder(path)
    write_record(folder.manifest_file, records.manifest)
    for run in records.runs:
        evaluations = [run.initial, *run.stages]
        run.info.initial, *run.info.stages = (
            PlannedStage(
                tasks=getattr(stage, "tasks", []),
                key="k",
                scores=dict.fromkeys(stage.predictions, "k"),
                perplexity=dict.fromkeys(stage.windows, "k"),
            )
            for stage in evaluations
        )
        folder.write_run_info(run.info)
        for stage, files in zip(evaluations, folder.stages(run.info), strict=True):
            for task, rows in stage.predictions.items():
                write_predictions(files.evaluation_file(EvalItem("scores", task)), rows, "k")
            for text, found in stage.windows.items():
                write_windows(files.evaluation_file(EvalItem("perplexity", text)), found, "k")
            if getattr(stage, "info", None):
                write_record(files.info_file, stage.info)
                write_columns(files.steps_file, stage.steps, "k")
    return path


def everything():
    """Seeds, orders, sweeps with picks, a joint run, a watched task and a diverged run."""
    random = np.random.default_rng(0)
    names = ["mrpc", "sst2", "sentiment140"]
    hardness = {name: random.random(400) for name in (*names, "trivia")}

    def right(task, level):
        return hardness[task] + random.normal(0, 0.03, 400) < level

    def run(method, skill, decay, seed, order, **info):
        tasks = names[:: -1 if order else 1]
        matrix = [
            {task: right(task, skill - decay * (i - j)) for j, task in enumerate(tasks[: i + 1])}
            | {"trivia": right("trivia", 0.8 - decay * i)}
            for i in range(len(tasks))
        ]
        if method in ("frozen", "probe"):
            matrix = [{task: hardness[task] < skill for task in row} for row in matrix]
            matrix = [row | {"trivia": hardness["trivia"] < 0.8} for row in matrix]
        if method == "lora-joint":
            matrix, info = matrix[-1:], {"trains": [tasks]}
        found = make_run(
            method,
            matrix,
            tasks=tasks,
            perplexity=(40, 40 * math.exp(decay * random.normal(20, 0.5))),
            initial={"trivia": hardness["trivia"] < 0.8},
            seed=seed,
            order=order,
            **info,
        )
        found.stages[-1].dev = {task: answers(skill - decay) for task in tasks}
        return found

    plain = {"frozen": (0.68, 0), "probe": (0.72, 0), "lora-joint": (0.9, 0)}
    plain |= {"lora-16+replay+anchor": (0.85, 0.01), "full": (0.9, 0.15), "vera-256": (0.78, 0.02)}
    swept = {
        "lora-16": {1e-4: (0.8, 0.02), 3e-4: (0.87, 0.05), 1e-3: (0.85, 0.12)},
        "curlora-16": {3e-4: (0.71, 0.002), 2e-3: (0.81, 0.03), 2e-2: (0.75, 0.16)},
    }
    runs = []
    for seed, order in np.ndindex(3, 2):
        runs += [run(method, *how, seed, order) for method, how in plain.items()]
        runs += [
            run(f"{family}-lr{rate}", *how, seed, order, family=family, swept={"rate": rate})
            for family, settings in swept.items()
            for rate, how in settings.items()
        ]
    lost = next(run for run in runs if run.info.method == "full" and run.info.seed == 2)
    lost.info.status, lost.info.problem = "diverged", "the loss is NaN at step 12 of sst2"
    lost.stages[1:] = [Stage(tasks=stage.tasks) for stage in lost.stages[1:]]
    records = make_records(runs, select="average_score")
    records.inputs = {name: {str(n): f"Row {n} of {name}." for n in range(400)} for name in names}
    return records


def score(task, stage="final"):
    """Return a measure for `estimate` and `by_seed`."""
    return lambda run: run.score(task, stage)
