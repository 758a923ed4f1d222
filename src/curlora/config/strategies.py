"""The strategies that exist: their settings, their traits, and which ones go together."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from curlora.config.base import Count, NotNegative, Positive, Settings, config_error
from curlora.config.key_defaults import STRATEGY_DEFAULTS, without_defaults
from curlora.config.sources import TextConfig
from curlora.config.specs import AdapterSpec, MethodPartSpec, by_name
from curlora.config.user_code.classes import UserClass, names_users_class, require_plain_arguments
from curlora.errors import suggest


class StrategySettings(Settings):
    """The base class of every strategy's settings."""

    name: str

    @property
    def spec(self) -> "StrategySpec":
        """The strategy's traits, from the `STRATEGIES` table."""
        return STRATEGIES[self.name]

    def options(self) -> dict[str, Any]:
        """Return all of the strategy's settings except its name."""
        return {key: value for key, value in self if key != "name"}

    def summary(self) -> dict[str, Any]:
        """Return the settings as plain values, for run.json."""
        return {"name": self.name, **self.options()}

    def _without_default(self, summary: dict[str, Any], *keys: str) -> dict[str, Any]:
        """Return `summary` without those of `keys` that are at their format 1 defaults.

        The first release lacked these settings, so leaving them out keeps its runs' identity.
        """
        return without_defaults(summary, {key: STRATEGY_DEFAULTS[self.name][key] for key in keys})


class Plain(StrategySettings):
    """The strategies that have no settings."""

    name: Literal["sequential", "joint", "isolated"]


class ReplaySettings(StrategySettings):
    """Replay stored rows of earlier tasks."""

    name: Literal["replay"]
    weight: NotNegative = 1.0
    size: Count = 200
    """How many rows the memory holds, over all earlier tasks."""
    batch_size: Count | None = None
    """Rows replayed at each step. By default as many as the step's own."""


class EwcSettings(StrategySettings):
    """Elastic weight consolidation: penalise changes to weights that earlier tasks rely on."""

    name: Literal["ewc"]
    weight: NotNegative = 100.0
    rows: Count = 200
    """How many of a task's rows estimate its Fisher information."""


class DistillSettings(StrategySettings):
    """Distil from the model as it was before the current task."""

    name: Literal["distill"]
    weight: NotNegative = 1.0
    temperature: Positive = 2.0
    rows: Count = 128
    """How many of an earlier task's prompts are asked again, where tasks answer in words."""

    def summary(self) -> dict[str, Any]:
        """Return the settings for run.json, leaving out `rows` if it is at its default."""
        return self._without_default(super().summary(), "rows")


class AnchorSettings(StrategySettings):
    """Keep the model's predictions on general text close to the base model's."""

    name: Literal["anchor"]
    weight: NotNegative = 1.0
    text: TextConfig | None = None
    """General text, given as for `perplexity`. By default the base model writes it."""
    passages: Count = 128
    length: Annotated[int, Field(ge=2)] = 48
    """Tokens in a passage or, under `chat`, the most in an answer."""
    batch_size: Count = 2
    """Passages at each step."""
    chat: bool | None = None
    """Have the base model answer general prompts in its chat template, as `repair` does. By default
    on if the model has a template and no `text` is given."""
    fresh: bool = False
    """Have it write new passages for every step, and use none twice."""
    system: str | None = None
    """Under `chat`, the system prompt that general requests come with. By default the one that a
    task's rows share. An empty one means none."""

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        """Reject perplexity-only settings in `text`, and settings that `chat` or `fresh` void."""
        measuring = {"max_tokens", "window", "stride", "after_each_task"}
        for key in measuring.intersection(self.text.given() if self.text else ()):
            raise config_error(f"`{key}` has no effect on an anchor. Remove it.", "text")
        if self.text and (self.chat or self.fresh):
            key = "chat" if self.chat else "fresh"
            raise config_error(f"`{key}` has the base model write the text. Remove one.", "text")
        if self.system is not None and (self.text or self.chat is False):
            raise config_error("has no effect without `chat`. Remove it.", "system")
        if self.fresh and self.passages != type(self).model_fields["passages"].default:
            raise config_error("has no effect, since `fresh` is set. Remove one.", "passages")
        return self

    def summary(self) -> dict[str, Any]:
        """Return the settings for run.json: `text` by its title, and newer ones only if set."""
        summary = super().summary() | {"text": self.text.title if self.text else None}
        summary["chat"] = bool(self.chat)
        return self._without_default(summary, "chat", "fresh", "system")


class OrthogonalSettings(StrategySettings):
    """Train a new LoRA for each task, and penalise its overlap with the earlier ones."""

    name: Literal["orthogonal"]
    weight: NotNegative = 0.5


class PlugIn(StrategySettings):
    """A user's own `curlora.Strategy`. Any further keys go to its constructor."""

    code: SkipJsonSchema[InstanceOf[UserClass]] = Field(exclude=True)
    arguments: SkipJsonSchema[dict[str, Any]] = {}

    @property
    def spec(self) -> "StrategySpec":
        """A spec with the default traits, since a user's strategy is not in `STRATEGIES`."""
        return StrategySpec(self.name, "", settings=PlugIn)

    def options(self) -> dict[str, Any]:
        """Return the keyword arguments for the constructor of the user's class."""
        return self.arguments


@dataclass(frozen=True)
class StrategySpec(MethodPartSpec):
    """The traits of a strategy, which is a technique against forgetting, such as replay.

    Args:
        settings: The block of settings that an experiment gives it.
        uses_earlier_stages: It works on what earlier stages trained.
        one_stage: It trains all tasks at once, so their order does not matter.
        adapter_per_task: It keeps an adapter for each task.
        isolates_tasks: Each task is scored by its own adapter alone.
        needs_shared_weights: It has an effect only if later tasks train what earlier ones did.
        only_adapter: The one adapter that it works with, if not all.
        extra_batches: Batches of task rows that it adds to each step, for the memory forecast.
        extra_copies: Copies of the adapter's weights in its state, for the disk forecast.
    """

    package = "experiment.methods.strategies"
    settings: type[StrategySettings] = Plain
    uses_earlier_stages: bool = False
    one_stage: bool = False
    adapter_per_task: bool = False
    isolates_tasks: bool = False
    needs_shared_weights: bool = False
    only_adapter: str | None = None
    extra_batches: int = 0
    extra_copies: int = 0


STRATEGIES = by_name(
    StrategySpec("sequential", "base:BuiltIn"),
    StrategySpec(
        "joint",
        "base:Joint",
        one_stage=True,
        no_looking_back="`joint` has no earlier task",
        clashes={"isolated": "`joint` has no earlier task"},
    ),
    StrategySpec(
        "isolated",
        "adapter_per_task:Isolated",
        adapter_per_task=True,
        isolates_tasks=True,
        no_looking_back="under `isolated` no task can harm another",
        clashes={"anchor": "under `isolated` perplexity is the untouched model's"},
    ),
    StrategySpec(
        "replay", "replay:Replay", ReplaySettings, uses_earlier_stages=True, extra_batches=1
    ),
    StrategySpec(
        "ewc",
        "ewc:Ewc",
        EwcSettings,
        uses_earlier_stages=True,
        needs_shared_weights=True,
        extra_copies=2,
    ),
    StrategySpec(
        "distill",
        "distillation:Distill",
        DistillSettings,
        uses_earlier_stages=True,
        needs_shared_weights=True,
    ),
    StrategySpec("anchor", "anchor:Anchor", AnchorSettings),
    StrategySpec(
        "orthogonal",
        "adapter_per_task:Orthogonal",
        OrthogonalSettings,
        uses_earlier_stages=True,
        adapter_per_task=True,
        only_adapter="lora",
        clashes={"ewc": "`orthogonal` freezes the weights that `ewc` would hold"},
    ),
)


def _read_strategy(value: Any, info: ValidationInfo) -> StrategySettings:
    """Validate one `strategy` entry: a built-in name, a class, or `file.py:Class`.

    The entry may also be a mapping, with one of those as its `name` and further settings.
    """
    block = dict(value) if isinstance(value, dict) else {"name": value}
    name = block.get("name")
    if isinstance(name, str) and name in STRATEGIES:
        return STRATEGIES[name].settings.model_validate(block, context=info.context)
    block.pop("name", None)
    if not isinstance(name, str | type):
        raise config_error("give a strategy's name or class, or `{name: replay, size: 100}`.")
    if not names_users_class(name):
        raise config_error(
            f'"{name}" is not a strategy. {suggest(str(name), STRATEGIES)} For one of your own, '
            "write `file.py:Class`."
        )
    code = UserClass.read(name, (info.context or {}).get("folder", Path()))
    require_plain_arguments(block)
    return PlugIn(name=code.name, code=code, arguments=block)


_Written = reduce(or_, [str, *(spec.settings for spec in STRATEGIES.values()), dict[str, Any]])
AnyStrategy = Annotated[
    StrategySettings, BeforeValidator(_read_strategy, json_schema_input_type=_Written)
]


def refuse_clashes(adapter: AdapterSpec, strategies: list[StrategySettings]) -> None:
    """Raise a `config_error` if the `strategies` repeat, or cannot be combined.

    Each strategy is checked against the other strategies and against the `adapter`.
    """
    specs = [strategy.spec for strategy in strategies]
    if len({spec.name for spec in specs}) < len(specs):
        raise config_error("names a strategy twice. Remove one.", "strategy")
    for first, other in product([*specs, adapter], specs):
        reason = first.clashes.get(other.name)
        if not reason and other.uses_earlier_stages:
            reason = first.no_looking_back
        if reason:
            raise config_error(
                f"`{first.name}` with `{other.name}` has no meaning: {reason}. Remove one.",
                "strategy",
            )
    for spec in specs:
        if spec.only_adapter not in (None, adapter.name):
            raise config_error(
                f"`{spec.name}` works with one adapter only. Use `adapter: {spec.only_adapter}`.",
                "strategy",
            )
        if spec.settings is PlugIn and not adapter.takes_steps:
            raise config_error(
                f"`{adapter.name}` takes no training steps for it to change. Use `frozen`.",
                "strategy",
            )
