"""The manifest of a run folder, which records what its runs have in common."""

from dataclasses import dataclass, field
from operator import not_
from typing import Any, Literal

from pydantic import BaseModel, Field

from curlora.data.amendments import Amendment
from curlora.store.diff_records import DiffInfo
from curlora.store.finding_records import Finding
from curlora.store.run_records import RunRecord

FORMAT = 1
SCORING_VERSION = 2

FolderKind = Literal["experiment", "diff", "watch", "score"]
"""What wrote a folder. `run`, `add` and `evaluate` all write an experiment's."""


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
