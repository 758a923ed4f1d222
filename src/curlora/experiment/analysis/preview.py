"""Preview an experiment for `curlora check`: the data as read, the plan and its likely cost."""

from pydantic import BaseModel
from tokenizers import Tokenizer

from curlora.config import Experiment, Method, Run
from curlora.data.examples import Split, TaskData
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.data.model_shape import BYTES_PER_WEIGHT, ModelShape
from curlora.store.finding_records import Finding
from curlora.store.manifest import SplitInfo

_SAMPLED_ROWS = 256
_LONG_BATCH = 1.2  # the longest batch's tokens over the mean batch's
_RUNTIME_BYTES = 0.8e9  # memory in use before any weights are loaded


class Forecast(BaseModel):
    """A rough estimate of what an experiment needs.

    Args:
        parameters: The model's size, estimated from its configuration.
        train_tokens: The tokens passed forward and back, over all the runs that train an adapter.
        memory_bytes: The largest peak of any run, for each dtype that the experiment may get.
        disk_bytes: The size of the weights that the run folder will keep.
    """

    parameters: int
    train_tokens: int
    memory_bytes: dict[str, int]
    disk_bytes: int


class RowPreview(BaseModel):
    """One example as it was read. The fields are those of `Example`."""

    id: str
    where: str
    texts: list[str]
    label: str
    roles: list[str]
    choices: list[str]
    answers: list[str]
    details: str


class SplitPreview(SplitInfo):
    """A split's size and classes, with its first rows."""

    first_rows: list[RowPreview]


class TaskPreview(BaseModel):
    """A task's splits. `train` is None for a task that is only evaluated."""

    name: str
    format: str
    head: str | None
    train: SplitPreview | None
    dev: SplitPreview | None
    eval: SplitPreview


class TextPreview(BaseModel):
    """A perplexity text's size and digest."""

    name: str
    characters: int
    digest: str


class Preview(BaseModel):
    """Everything that `curlora check` prints."""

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
    """Collect what `curlora check` prints.

    Args:
        experiment: The resolved experiment.
        inputs: Its tasks and perplexity texts, loaded.
        findings: The problems that the checks found.
        notices: Remarks to show after those that loading the inputs gave.
        rows: How many of each split's first rows to include.
        forecast: The estimated cost, if there is one.
    Returns:
        The preview, which can be printed or written as JSON.
    """
    return Preview(
        model=experiment.model.name,
        methods=[method.name for method in experiment.methods],
        seeds=experiment.file.seeds,
        runs=len(experiment.runs),
        forecast=forecast,
        tasks=[_preview_task(data, rows) for data in inputs.tasks.values()],
        texts=[
            TextPreview(name=name, characters=len(text.text), digest=text.digest)
            for name, text in inputs.texts.items()
        ],
        findings=findings,
        notices=[*inputs.notices, *notices],
    )


def forecast(
    experiment: Experiment, inputs: Inputs, files: ModelFiles, tokenizer: Tokenizer
) -> Forecast | None:
    """Estimate an experiment's tokens, memory and disk space without loading the model.

    Args:
        experiment: The resolved experiment.
        inputs: Its tasks, loaded.
        files: The model's files, of which only the configuration is read.
        tokenizer: The model's tokenizer, to measure a sample of the training rows.
    Returns:
        The estimate, or None if the configuration gives the model's size under no known keys.
    """
    shape = ModelShape.from_config(files.config.get("text_config") or files.config)
    if shape is None:
        return None
    trained = {name: data for name, data in inputs.tasks.items() if len(data.train)}
    lengths = {name: _sampled_lengths(data, tokenizer) for name, data in trained.items()}

    def row_tokens(method: Method, task: str) -> float:
        limit = method.training[task].max_length
        return sum(min(length, limit) for length in lengths[task]) / len(lengths[task])

    def run_tokens(run: Run) -> float:
        return sum(
            len(data.train) * run.method.training[task].epochs * row_tokens(run.method, task)
            for task, data in trained.items()
        )

    def memory(method: Method, dtype: str) -> float:
        size = BYTES_PER_WEIGHT[dtype]
        model = experiment.model
        weights = shape.weight_bytes(dtype, model.quantize or dtype)
        batches = (method.training[task].batch_size * row_tokens(method, task) for task in trained)
        extra = sum(spec.extra_batches for spec in method.strategy_specs)
        tokens = _LONG_BATCH * max(batches, default=0) * (1 + extra)
        per_token = shape.activations(model.gradient_checkpointing or not method.spec.changes_model)
        # A trained weight also has a gradient, two moments, and a copy or master in float32.
        return _RUNTIME_BYTES + weights + 16 * shape.trainable(method) + tokens * per_token * size

    def disk(run: Run) -> int:
        stages = 1 if run.method.is_joint else len(run.tasks)
        specs = run.method.strategy_specs
        copies = [1 + sum(spec.extra_copies for spec in specs)] * stages
        if any(spec.adapter_per_task for spec in specs):
            copies = [count + 1 for count in range(1, stages + 1)]
        kept = copies[-1:] if experiment.file.keep_weights == "last" else copies
        sums = 4 * run.method.options.get("features", 0) ** 2  # half a square, in float64
        return int(4 * shape.trainable(run.method) * sum(kept) + sums * len(kept))

    runs = experiment.runs
    dtypes = (
        ("float32", "bfloat16") if experiment.model.dtype == "auto" else (experiment.model.dtype,)
    )
    return Forecast(
        parameters=shape.parameters,
        train_tokens=round(sum(run_tokens(r) for r in runs if r.method.spec.changes_model)),
        memory_bytes={
            dtype: round(max(memory(method, dtype) for method in experiment.methods))
            for dtype in dtypes
        },
        disk_bytes=sum(map(disk, runs)),
    )


def _preview_task(data: TaskData, rows: int) -> TaskPreview:
    """Return a task's preview, with the size, classes and first `rows` rows of each split."""

    def shown(split: Split) -> SplitPreview:
        first = [RowPreview.model_validate(e, from_attributes=True) for e in split.examples[:rows]]
        return SplitPreview(
            rows=len(split), classes=split.counts, digest=split.digest, first_rows=first
        )

    return TaskPreview(
        name=data.name,
        format=data.task.format,
        head=data.task.head_name if data.task.spec.has_head else None,
        train=None if data.task.watch else shown(data.train),
        dev=shown(data.dev) if data.dev else None,
        eval=shown(data.eval),
    )


def _sampled_lengths(data: TaskData, tokenizer: Tokenizer) -> list[int]:
    """Return the lengths in tokens of evenly spaced training rows."""
    rows = data.train.examples[:: max(1, len(data.train) // _SAMPLED_ROWS)]
    texts = []
    for row in rows:
        answer = "" if data.task.spec.has_head else row.label
        texts.append("\n".join([data.task.prompt or "", *row.texts, row.details, answer]))
    return [len(row) for row in tokenizer.encode_batch([text.strip() for text in texts])]
