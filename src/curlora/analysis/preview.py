"""What `curlora check` shows: the data as read, the plan and the findings."""

from pydantic import BaseModel

from curlora.data.examples import Split
from curlora.data.inputs import Inputs
from curlora.experiment import Experiment
from curlora.records.types import Finding, SplitInfo


class RowPreview(BaseModel):
    id: str
    texts: list[str]
    label: str


class SplitPreview(SplitInfo):
    first_rows: list[RowPreview]


class TaskPreview(BaseModel):
    name: str
    train: SplitPreview | None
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
    tasks: list[TaskPreview]
    texts: list[TextPreview]
    findings: list[Finding]
    notices: list[str]


def preview(
    experiment: Experiment, inputs: Inputs, findings: list[Finding], notices: list[str], rows: int
) -> Preview:
    def shown(split: Split) -> SplitPreview:
        first = [
            RowPreview(id=e.id, texts=[*e.texts], label=e.label) for e in split.examples[:rows]
        ]
        return SplitPreview(
            rows=len(split), classes=split.counts, digest=split.digest, first_rows=first
        )

    tasks = inputs.tasks.values()
    return Preview(
        model=experiment.model.name,
        methods=[method.name for method in experiment.methods],
        seeds=experiment.file.seeds,
        runs=len(experiment.runs),
        tasks=[TaskPreview(name=t.name, train=shown(t.train), eval=shown(t.eval)) for t in tasks],
        texts=[
            TextPreview(name=name, characters=len(text.text), digest=text.digest)
            for name, text in inputs.texts.items()
        ],
        findings=findings,
        notices=[*(notice for task in tasks for notice in task.notices), *notices],
    )
