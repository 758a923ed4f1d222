"""A method as an experiment file gives it: an adapter, and settings of its own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from curlora.experiment.base import Count, Name, NotNegative, OneOrMore, Positive, mistake
from curlora.experiment.sources import UserPath
from curlora.experiment.strategies import AnyStrategy, StrategySettings, refuse_clashes
from curlora.experiment.training import INPUT_SETTINGS, Training


@dataclass(frozen=True)
class AdapterKind:
    settings: tuple[str, ...] = ()
    unused_training: frozenset[str] = frozenset()


_LOW_RANK = ("rank", "alpha", "target_modules")
ADAPTERS = {
    "frozen": AdapterKind(unused_training=frozenset({"learning_rate"})),
    "probe": AdapterKind(unused_training=frozenset(Training.model_fields) - INPUT_SETTINGS),
    "lora": AdapterKind((*_LOW_RANK, "init", "start_from")),
    "curlora": AdapterKind((*_LOW_RANK, "sampling", "smoothing", "replacement", "start_from")),
    "full": AdapterKind(("start_from",)),
    "peft": AdapterKind(("config", "start_from")),
}
CONTROLS = ("frozen", "probe")
"""The adapters that leave the model as it is."""


class MethodEntry(Training):
    shorthand = "adapter"

    name: Name | None = None
    """By default the adapter and rank, then whatever else tells the method from the others."""
    adapter: Literal["frozen", "probe", "lora", "curlora", "full", "peft"]
    rank: Count = 16
    alpha: Positive = 1.0
    """Multiplies the update directly; it is not divided by the rank."""
    target_modules: list[str] | str | None = None
    """Layer names, a pattern or `all-linear`. By default the query, key and value projections."""
    init: Literal["peft", "rank"] = "peft"
    """LoRA's A is uniform within 1/sqrt(inputs) (`peft`) or within 1/sqrt(rank) (`rank`)."""
    sampling: Literal["inverted", "uniform", "norm"] = "inverted"
    """How CURLoRA draws its columns and rows."""
    smoothing: NotNegative = 0.0
    """Added to each probability before CURLoRA inverts it."""
    replacement: bool = False
    """Let CURLoRA draw an index more than once."""
    config: dict[str, Any] = {}
    """For `adapter: peft`: the `peft_type`, and the arguments of its configuration class."""
    start_from: UserPath | None = None
    """Go on from a saved PEFT adapter, or from a stage folder of another run."""
    strategy: Annotated[list[AnyStrategy], OneOrMore] = []
    """What is done against forgetting: one strategy, or several. By default nothing."""
    tasks: dict[str, Training] = Field(default_factory=dict)
    """Training settings for this method on one task, by the task's name."""

    @model_validator(mode="after")
    def _refuse_foreign_settings(self) -> Self:
        kind = ADAPTERS[self.adapter]
        foreign = {key for other in ADAPTERS.values() for key in other.settings}
        for key in self.given():
            if key in kind.unused_training or (key in foreign and key not in kind.settings):
                cure = "Give PEFT's setting in `config`" if self.adapter == "peft" else "Remove it"
                raise mistake(f"has no effect on `{self.adapter}`. {cure}.", key)
        if self.smoothing and self.sampling == "uniform":
            raise mistake("has no effect with `sampling: uniform`. Remove it.", "smoothing")
        if self.adapter == "peft" and not (self.start_from or "peft_type" in self.config):
            raise mistake("needs a `peft_type`, as in `{peft_type: VERA, r: 64}`.", "config")
        refuse_clashes(self.adapter, self.strategy)
        return self

    def options(self) -> dict[str, Any]:
        """The adapter's settings. A saved adapter brings its own, which any given must match."""
        keys = [key for key in ADAPTERS[self.adapter].settings if key != "start_from"]
        return {
            key: getattr(self, key) for key in keys if not self.start_from or key in self.given()
        }

    def strategies(self) -> tuple[StrategySettings, ...]:
        return tuple(strategy for strategy in self.strategy if strategy.name != "sequential")

    def training(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if key in Training.model_fields}


@dataclass(frozen=True)
class Method:
    """One column of the results: no sweep is left, and every task's settings are resolved."""

    name: str
    family: str
    """What the variants of one sweep have in common: the name without the swept settings."""
    adapter: str
    options: dict[str, Any]
    training: dict[str, Training]
    swept: dict[str, Any]
    strategies: tuple[StrategySettings, ...] = ()
    start_from: Path | None = None
    idle: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each task, the training settings that its format does not use, and why."""

    def uses(self, strategy: str) -> bool:
        return any(each.name == strategy for each in self.strategies)

    def settings(self) -> dict[str, Any]:
        """Everything that has an effect, as plain values."""
        training = {task: self.training_settings(task) for task in self.training}
        start = {"start_from": self.start_from.name} if self.start_from else {}
        strategy = [each.summary() for each in self.strategies]
        return {
            "adapter": self.adapter,
            **self.options,
            **start,
            "strategy": strategy,
            "training": training,
        }

    def training_settings(self, task: str) -> dict[str, Any]:
        training = self.training[task]
        unused = ADAPTERS[self.adapter].unused_training.union(
            training.idle_settings(), self.idle.get(task, ())
        )
        return training.model_dump(exclude=set(unused))


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """What identifies a method's settings, also once later versions have added more."""
    fields = MethodEntry.model_fields
    return {
        key: value
        for key, value in settings.items()
        if key not in fields or value != fields[key].get_default(call_default_factory=True)
    }
