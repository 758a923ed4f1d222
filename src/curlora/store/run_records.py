"""What a run folder stores about one run: its plan, its stages and their results."""

from dataclasses import dataclass, field
from operator import not_
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from curlora.config.specs import EXTERNAL, is_control
from curlora.config.strategies import STRATEGIES
from curlora.store.measurements import EvalItem, Evaluation

BARE = -1
"""In a run with `start_from`, the stage number of the base model without those starting weights."""

Status = Literal["unfinished", "done", "diverged", "failed"]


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
