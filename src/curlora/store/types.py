"""The records that a run folder stores. Every metric and report is derived from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import not_
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from curlora.config.specs import EXTERNAL, is_control
from curlora.config.strategies import STRATEGIES
from curlora.data.amendments import Amendment

FORMAT = 1
SCORING_VERSION = 2

POSITION_ENDS = (4, 16, 32, 128, 512)
"""The token positions at which a window's spans end. One more span holds the rest."""
SHORT_CONTEXT = 32
BARE = -1
"""In a run with `start_from`, the stage number of the base model without those starting weights."""

Status = Literal["unfinished", "done", "diverged", "failed"]
FolderKind = Literal["experiment", "diff", "watch", "score"]
"""What wrote a folder. `run`, `add` and `evaluate` all write an experiment's."""

Concern = Literal["broken", "moved", "inconclusive"]
"""Each status of a diff that is less than "intact", gravest first."""

RULES = 2
"""The version of the rules by which a diff's verdicts follow from its records."""

CUT_SHORT = "cut_short"
"""The measure that is 1 for a reply that reached `max_new_tokens`."""


@dataclass(frozen=True)
class Predictions:
    """A model's answers to one split of a task, row by row.

    Args:
        scores: Each row's score: 1 or 0 for a classification.
        groups: Each row's group. Rows of one group are not independent.
        probabilities: Shape (rows, classes).
        measures: Further numbers for each row, by name.
    """

    examples: list[str]
    predictions: list[str]
    gold: list[str]
    scores: np.ndarray
    groups: list[str] | None = None
    classes: list[str] | None = None
    probabilities: np.ndarray | None = None
    measures: dict[str, np.ndarray] = field(default_factory=dict)

    def first(self, count: int) -> "Predictions":
        """Return only the first `count` rows."""
        if count >= len(self.examples):
            return self
        return Predictions(
            self.examples[:count],
            self.predictions[:count],
            self.gold[:count],
            self.scores[:count],
            self.groups and self.groups[:count],
            self.classes,
            None if self.probabilities is None else self.probabilities[:count],
            {name: values[:count] for name, values in self.measures.items()},
        )

    def without_text(self) -> "Predictions":
        """Return these scores with the predicted and gold texts blanked. Class names stay."""
        if self.classes:
            return self
        blank = [""] * len(self.gold)
        return replace(self, predictions=blank, gold=blank)


@dataclass(frozen=True)
class Windows:
    """Perplexity measurements: each text window's total log-likelihood and scored token count.

    Args:
        log_likelihood_by_position: Shape (windows, spans), split at `POSITION_ENDS`. The first
            release did not record it.
        tokens_by_position: The token counts of the same spans.
    """

    log_likelihood: np.ndarray
    tokens: np.ndarray
    log_likelihood_by_position: np.ndarray | None = None
    tokens_by_position: np.ndarray | None = None

    @property
    def short_context(self) -> "Windows | None":
        """The totals over only the first `SHORT_CONTEXT` tokens of each window.

        None if positions were not recorded, or if no later token was scored.
        """
        sums, counts = self.log_likelihood_by_position, self.tokens_by_position
        spans = POSITION_ENDS.index(SHORT_CONTEXT) + 1
        if sums is None or counts is None or not counts[:, spans:].any():
            return None
        scored = counts[:, :spans].any(1)  # in overlapping windows, they are only context
        return Windows(sums[scored, :spans].sum(1), counts[scored, :spans].sum(1))

    @property
    def perplexity(self) -> float:
        """The perplexity of the whole text: exp of the mean negative log-likelihood per token."""
        return math.exp(-self.log_likelihood.sum() / self.tokens.sum())


@dataclass(frozen=True)
class Drift:
    """The KL divergence of a model from its base, on each prompt or each window of a text.

    Args:
        kl: The sum over the scored tokens of KL(base || model), in nats.
        tokens: How many tokens were scored.
        first_kl: The KL divergence at the first scored token.
        same_top: At how many scored tokens the two models have the same top-1 prediction.
        answer: For a prompt, the answer that the model generated.
        answer_tokens: That answer's length in tokens.
        junk: The sum over the scored tokens of the chance of sampling one that the base model all
            but rules out.
        base_junk: The same sum for the base model itself.
    """

    kl: np.ndarray
    tokens: np.ndarray
    first_kl: np.ndarray
    same_top: np.ndarray
    answer: np.ndarray | None = None
    answer_tokens: np.ndarray | None = None
    junk: np.ndarray | None = None
    base_junk: np.ndarray | None = None


class EvalItem(NamedTuple):
    """One thing to measure: a split of a task, or a text.

    Args:
        kind: `scores` for a task's evaluation rows, `dev` for its held-out training rows,
            `refit` for its evaluation rows under a new head, `upcoming` for those rows just before
            it is trained, and `perplexity` or `drift` for a text.
        name: The task's or text's name.
        key: The hash of everything that the result depends on, if it is to be stored.
    """

    kind: Literal["scores", "dev", "refit", "upcoming", "perplexity", "drift"]
    name: str
    key: str = ""

    @property
    def task(self) -> str | None:
        """The name of the task that is evaluated, or None for perplexity and drift."""
        return None if self.kind in ("perplexity", "drift") else self.name


@dataclass
class Evaluation:
    """Everything that was measured with one set of weights.

    Args:
        predictions: By task.
        windows: By perplexity text.
        dev: By task, on rows held out from training, for choosing between settings.
        drift: By set of prompts, or text.
        refit: By task, with a new head in place of the one that was trained.
        upcoming: For the task that is trained next, if it has classes that its head knows already.
    """

    predictions: dict[str, Predictions] = field(default_factory=dict)
    windows: dict[str, Windows] = field(default_factory=dict)
    dev: dict[str, Predictions] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    refit: dict[str, Predictions] = field(default_factory=dict)
    upcoming: dict[str, Predictions] = field(default_factory=dict)

    def of_kind(self, item: EvalItem) -> Any:
        """Return the dict, such as `predictions`, that holds results of `item`'s kind."""
        name = {"scores": "predictions", "perplexity": "windows"}.get(item.kind, item.kind)
        return getattr(self, name)

    def __contains__(self, item: EvalItem) -> bool:
        return item.name in self.of_kind(item)

    def summary(self) -> dict[str, float]:
        """Return each task's mean score as `score/TASK`, and each text's `perplexity/TEXT`."""
        scores = {f"score/{k}": float(rows.scores.mean()) for k, rows in self.predictions.items()}
        return scores | {f"perplexity/{k}": each.perplexity for k, each in self.windows.items()}


class StageInfo(BaseModel):
    """The contents of stage.json.

    Args:
        adapter_parameters: How many numbers the adapter stores after this stage, trainable or not.
        update_size: |delta W| / |W| over the adapted layers, in Frobenius norms.
        processes: The most processes that shared its training.
        needs_code: Its adapter is a user's, and cannot be loaded without their code.
    """

    key: str
    train_seconds: float = 0.0
    train_tokens: int = 0
    adapter_parameters: int = 0
    update_size: float | None = None
    processes: int = 1
    needs_code: bool = False


@dataclass
class Stage(Evaluation):
    """The training of one stage, and the evaluation after it.

    Args:
        info: None until the stage is trained.
        steps: A value for each step: `task`, `loss`, `learning_rate`, and any further loss terms.
        title: The name of a checkpoint that was trained elsewhere.
    """

    tasks: list[str] = field(default_factory=list)
    info: StageInfo | None = None
    steps: dict[str, np.ndarray] = field(default_factory=dict)
    title: str | None = None


class PlannedStage(BaseModel):
    """What a stage trains and measures, with the key of each piece of work.

    Args:
        identity: The settings that the key is a hash of, kept so that a message can name what
            changed.
        scores: The key of each task's evaluation.
        perplexity: The key of each text's evaluation.
        problem: Why nothing is measured on this checkpoint.
    """

    tasks: list[str]
    title: str | None = None
    key: str = ""
    identity: dict[str, Any] = {}
    scores: dict[str, str] = {}
    dev: dict[str, str] = {}
    refit: dict[str, str] = {}
    upcoming: dict[str, str] = Field({}, exclude_if=not_)
    perplexity: dict[str, str] = {}
    drift: dict[str, str] = {}
    problem: str | None = None

    @property
    def items(self) -> list[EvalItem]:
        """Everything that is measured with this stage's weights."""
        return [
            EvalItem(kind, name, key)
            for kind in ("scores", "dev", "refit", "upcoming", "perplexity", "drift")
            for name, key in getattr(self, kind).items()
        ]

    @property
    def new_tasks(self) -> list[EvalItem]:
        """The planned evaluations of the tasks that this stage trains."""
        return [item for item in self.items if item.task in self.tasks]

    @property
    def other_tasks(self) -> list[EvalItem]:
        """The planned evaluations of the tasks that this stage does not train."""
        return [item for item in self.items if item.task and item.task not in self.tasks]

    @property
    def texts(self) -> list[EvalItem]:
        """The planned perplexity and drift evaluations."""
        return [item for item in self.items if item.task is None]

    def drop(self, item: EvalItem) -> None:
        """Remove the evaluation `item` from this stage's plan."""
        del getattr(self, item.kind)[item.name]


class Traits(BaseModel):
    """What readers of a folder need to know about a method, without knowing its name.

    Args:
        is_control: It leaves the model as it is.
        is_joint: It trains all tasks at once.
        is_isolated: Each task is scored by an adapter of its own.
        is_external: Its weights were trained elsewhere.
    """

    is_control: bool = False
    is_joint: bool = False
    is_isolated: bool = False
    is_external: bool = False

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Traits":
        """Look the traits up by the adapter's and strategies' names in a method's settings."""
        names = [entry["name"] for entry in settings.get("strategy") or ()]
        strategies = [STRATEGIES[name] for name in names if name in STRATEGIES]
        return cls(
            is_control=is_control(settings.get("adapter")),
            is_joint=any(spec.one_stage for spec in strategies),
            is_isolated=any(spec.isolates_tasks for spec in strategies),
            is_external=settings.get("adapter") == EXTERNAL.name,
        )


class RunInfo(BaseModel):
    """The contents of run.json: one run's method, seed, order, status and plan.

    Args:
        tasks: The trained tasks, in this run's order.
        family: Shared by the methods of one sweep.
        traits: Stored, and inferred from `settings` for a folder that lacks them.
        problem: Why the run diverged or failed.
        own_scoring: Whether a user's strategy chose the weights that score each task.
        position: The run's place in the whole experiment, by which shards are joined.
        bare: With `start_from`, what is measured on the base model without the starting weights.
    """

    id: str
    method: str
    seed: int
    order: int = 0
    tasks: list[str]
    family: str | None = None
    swept: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    traits: Traits = Field(default_factory=lambda fields: Traits.of(fields["settings"]))
    status: Status = "unfinished"
    problem: str | None = None
    trainable_parameters: int | None = None
    own_scoring: bool = False
    position: int = 0
    initial: PlannedStage = PlannedStage(tasks=[])
    stages: list[PlannedStage] = []
    bare: PlannedStage = PlannedStage(tasks=[])

    @property
    def is_ridge(self) -> bool:
        """Whether its heads are solved from running sums, which can be amended exactly."""
        return self.settings.get("adapter") == "ridge"

    @property
    def title(self) -> str:
        """The run's name in messages, such as "lora-16, seed 0, order 1"."""
        return f"{self.method}, seed {self.seed}" + (f", order {self.order}" if self.order else "")


@dataclass
class RunRecord:
    """One run's `info` and all of its stored results, read into memory.

    Args:
        initial: The model before any training.
        stages: One for each planned stage; those not reached are empty.
        bare: With `start_from`, the results of the base model without the starting weights.
    """

    info: RunInfo
    initial: Evaluation
    stages: list[Stage]
    bare: Evaluation = field(default_factory=Evaluation)


class SplitInfo(BaseModel):
    """What the manifest records about a split: its row count, class counts and content hash."""

    rows: int
    classes: dict[str, int]
    digest: str


class TaskInfo(BaseModel):
    """What the manifest records about a task.

    Args:
        head: None for a task that answers in words.
        train: None for a task that is only evaluated.
        train_key: A hash of the settings by which the training rows were read.
        scoring_key: A hash of the evaluation rows and of how they are scored.
        scoring_version: 1 dropped signs and decimal points, and took thinking for the answer.
        drops_turns: Whether a long chat loses its oldest turns. If not, each of its turns is cut.
        amended: If `curlora amend` has changed it, the record of the task as it is now scored.
    """

    name: str
    format: str = "head"
    metric: str = "accuracy"
    head: str | None = None
    classes: list[str]
    train: SplitInfo | None
    eval: SplitInfo
    dev: SplitInfo | None = None
    train_key: str | None = None
    scoring_key: str | None = None
    scoring_version: int = 1
    drops_turns: bool = False
    settings: dict[str, Any] = {}
    amended: "TaskInfo | None" = Field(None, exclude_if=not_)


class TextInfo(BaseModel):
    """What the manifest records about a perplexity text: its hash, windows and token count."""

    name: str
    digest: str
    window: int | None = None
    stride: int | None = None
    scored_tokens: int


class ModelInfo(BaseModel):
    """What the manifest records about the base model.

    Args:
        folder: A local model's place, relative to the run folder.
    """

    name: str
    revision: str
    dtype: str
    folder: str | None = None
    settings: dict[str, Any] = {}

    @property
    def is_encoder(self) -> bool:
        """Whether the base model is an encoder, which is so if its settings record a `pooling`."""
        return "pooling" in self.settings


class Answers(BaseModel):
    """A prompt, with a base model's answer and a fine-tune's and, for a task, the right one."""

    prompt: str
    base: str
    tuned: str
    right: str | None = Field(None, exclude_if=not_)


class Finding(BaseModel):
    """A problem or observation to report.

    Args:
        code: The kind of problem, such as "never-stops".
        method: The method or the fine-tune that it concerns, if any.
        task: The task that it concerns, if any.
        message: What was seen, and what to do about it.
        status: In a diff, the best status that the fine-tune can have with this finding.
        examples: In a diff, a few rows that show the problem.
    """

    code: str
    method: str | None = None
    task: str | None = None
    message: str
    status: Concern | None = Field(None, exclude_if=not_)
    examples: list[Answers] = Field([], exclude_if=not_)

    def with_status(self, status: Concern | None, examples: Sequence[Answers] = ()) -> "Finding":
        """Return a copy that has this `status`, and the first three of `examples`."""
        return self.model_copy(update={"status": status, "examples": list(examples[:3])})


class Style(BaseModel):
    """The set phrases around a model's answers, such as a greeting and a sign-off."""

    openings: list[str] = []
    closings: list[str] = []


class DriftInfo(BaseModel):
    """One source that drift was measured on: a set of prompts, or a text.

    For a set of prompts, `prompts` has the last turn of each and `topics` the topic of each.
    """

    name: str
    prompts: list[str] = []
    topics: list[str] = []


class SavedModel(BaseModel):
    """A model's folder, as it was when it was measured.

    Args:
        stage: The number of the stage that has its results, or None for the base model.
        folder: Its place, relative to the run folder.
        fingerprint: A hash of the files that a loader reads there. For a trainer's folder, those
            of its last model.
    """

    stage: int | None
    folder: str
    fingerprint: str


class Deployment(BaseModel):
    """A GGUF file or a server, which a diff expects to equal its reference.

    Args:
        runtime: "gguf" for a file. Else "llama-server", "ollama", "vllm", or "server" for another.
        precision: How its weights are stored, such as "Q4_K_M", if that is known.
        is_quantised: Whether they are known to have fewer than 16 bits.
        size: The size of the file, in bytes.
        own_drift: For a server, the drift between two of its answers to the same prompts.
        strength: How much of the reference's adapter it shows: 1 is all of it, and 0 is none.
        not_seen: A phrase for each thing that could not be looked at.
    """

    runtime: str
    precision: str | None = None
    is_quantised: bool = False
    size: int | None = None
    own_drift: float = 0.0
    strength: float | None = None
    not_seen: list[str] = []

    @property
    def is_file(self) -> bool:
        """Whether it is a GGUF file, and not a server."""
        return self.runtime == "gguf"


class DiffInfo(BaseModel):
    """What the manifest records about a `curlora diff`.

    Args:
        base: The base model, as it was named.
        sources: What drift was measured on.
        kinds: For each task: "check", "benchmark", or "task" if the model was fine-tuned for it.
        chance: For each multiple-choice task, the score of guessing.
        adapters: The checkpoints that are adapters.
        locations: Where each checkpoint was, by name. One in memory has no entry.
        task_files: The files of `--task`, for a repair. Empty if a task has no training rows.
        max_drift: If `watch` wrote the folder, its limit.
        of_classifiers: Whether the models are classifiers, which are compared class by class.
        rules: The `RULES` of the release that measured it. Its verdicts always follow those.
        own_prompts: Whether drift was measured on the user's prompts.
        system: The system prompt under which the built-in requests were asked, if any.
        task_system: The system prompt that the rows of `--task` share, if any.
        task_style: The set phrases around the answers of `--task`.
        looks: For each built-in check, the numbers of rows after which its test could stop.
        levels: For each check with several levels of difficulty, the one that was asked.
        left_out: The parts of the `core` suite that no fine-tune was asked, each with the reason.
        deployments: If the models are GGUF files or servers, what is known of each, by name.
        load_arguments: The options that said how to load the models, for a repair.
    """

    base: str
    sources: list[DriftInfo] = []
    kinds: dict[str, Literal["check", "benchmark", "task"]] = {}
    chance: dict[str, float] = {}
    adapters: list[str] = []
    locations: dict[str, str] = {}
    task_files: list[str] = []
    max_drift: float | None = None
    of_classifiers: bool = False
    rules: int = 1
    own_prompts: bool = False
    system: str | None = None
    task_system: str | None = None
    task_style: Style = Style()
    looks: dict[str, list[int]] = {}
    levels: dict[str, str] = {}
    left_out: dict[str, str] = {}
    deployments: dict[str, Deployment] = Field({}, exclude_if=not_)
    load_arguments: list[str] = Field([], exclude_if=not_)


class Manifest(BaseModel):
    """The contents of manifest.json: what the runs in a folder have in common.

    Args:
        shard: Set if the folder holds only a share of the experiment's runs.
        select: The metric, on held-out training rows, that picks the best method of each sweep.
        findings: Findings about the data and settings, which cannot be derived from the records.
        made_for: The models that `diff` was given, or the table that `score` was. A path is
            relative to the run folder.
        saved: The models that were trained elsewhere, and read from local folders.
        amendments: What `curlora amend` has done, oldest first.
    """

    format: int = FORMAT
    name: str
    note: str | None = None
    published: str | None = None
    store_text: bool = True
    shard: str | None = None
    select: str | None = None
    model: ModelInfo | None = None
    tasks: list[TaskInfo]
    texts: list[TextInfo] = []
    runs: list[str] = []
    findings: list[Finding] = []
    environment: dict[str, str] = {}
    diff: DiffInfo | None = None
    made_for: list[str] = []
    saved: list[SavedModel] = []
    amendments: list[Amendment] = Field([], exclude_if=not_)

    def as_amended(self) -> "Manifest":
        """Return a copy whose tasks have the classes and the rows that are now scored."""
        return self.model_copy(update={"tasks": [task.amended or task for task in self.tasks]})

    @property
    def kind(self) -> FolderKind:
        """Which command wrote the folder: "diff", "watch", "score" or "experiment"."""
        if self.diff:
            return "diff" if self.diff.max_drift is None else "watch"
        return "score" if self.is_imported else "experiment"

    @property
    def is_imported(self) -> bool:
        """Whether `curlora score` made these records from another framework's predictions."""
        return any(task.format == "imported" for task in self.tasks)


@dataclass
class Records:
    """A run folder's manifest and all of its runs' results, read into memory.

    Args:
        inputs: The text of each task's evaluation rows by example id, if the folder keeps it.
        failure: The error of the folder's last command, if that failed.
    """

    manifest: Manifest
    runs: list[RunRecord]
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    failure: str | None = None
