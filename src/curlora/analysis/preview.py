"""What `curlora check` shows: the data as read, the plan and the findings."""

from pydantic import BaseModel

from curlora.analysis.forecast import Forecast
from curlora.data.examples import Split, TaskData
from curlora.data.inputs import Inputs
from curlora.experiment import Experiment
from curlora.records.types import Finding, SplitInfo


class RowPreview(BaseModel):
    id: str
    where: str
    texts: list[str]
    label: str
    roles: list[str]
    choices: list[str]
    answers: list[str]


class SplitPreview(SplitInfo):
    first_rows: list[RowPreview]


class TaskPreview(BaseModel):
    name: str
    format: str
    head: str | None
    train: SplitPreview | None
    """None for a task that is only evaluated."""
    dev: SplitPreview | None
    eval: SplitPreview


class TextPreview(BaseModel):
    name: str
    characters: int
    digest: str


class Preview(BaseModel):
    model: str
    methods: list[str]
    seeds: list[int]
    runs: int
    forecast: Forecast | None
    tasks: list[TaskPreview]
    texts: list[TextPreview]
    findings: list[Finding]
    notices: list[str]


def preview(
    experiment: Experiment,
    inputs: Inputs,
    findings: list[Finding],
    notices: list[str],
    rows: int,
    forecast: Forecast | None,
) -> Preview:
    return Preview(
        model=experiment.model.name,
        methods=[method.name for method in experiment.methods],
        seeds=experiment.file.seeds,
        runs=len(experiment.runs),
        forecast=forecast,
        tasks=[_task(data, rows) for data in inputs.tasks.values()],
        texts=[
            TextPreview(name=name, characters=len(text.text), digest=text.digest)
            for name, text in inputs.texts.items()
        ],
        findings=findings,
        notices=[*inputs.notices, *notices],
    )


def _task(data: TaskData, rows: int) -> TaskPreview:
    def shown(split: Split) -> SplitPreview:
        first = [
            RowPreview.model_validate(row, from_attributes=True) for row in split.examples[:rows]
        ]
        return SplitPreview(
            rows=len(split), classes=split.counts, digest=split.digest, first_rows=first
        )

    return TaskPreview(
        name=data.name,
        format=data.task.format,
        head=data.task.head_name if data.task.format == "head" else None,
        train=None if data.task.watch else shown(data.train),
        dev=shown(data.dev) if data.dev else None,
        eval=shown(data.eval),
    )
