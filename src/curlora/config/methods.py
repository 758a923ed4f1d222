"""A method: as an experiment file gives it (`MethodEntry`), and resolved (`Method`)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from curlora.config.base import Count, Name, NotNegative, OneOrMore, Positive, config_error, one_of
from curlora.config.sources import UserPath
from curlora.config.specs import ADAPTERS, CORDA, EXTERNAL, USERS_UPDATE, AdapterSpec
from curlora.config.strategies import (
    AnyStrategy,
    PlugIn,
    StrategySettings,
    StrategySpec,
    refuse_clashes,
)
from curlora.config.training import TrainingConfig
from curlora.config.user_code.classes import UserClass, names_users_class, require_plain_arguments

RIDGE_FEATURES = 3000
_ADAPTER_SETTINGS = {key for spec in ADAPTERS.values() for key in spec.settings}


class MethodEntry(TrainingConfig):
    """One entry of `methods`: an adapter, strategies, and training settings of its own."""

    shorthand = "adapter"

    name: Name | None = None
    """By default the adapter and rank, then whatever else tells the method from the others."""
    adapter: Annotated[str, one_of(ADAPTERS)]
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
    features: Annotated[int, Field(ge=0, le=20_000)] = RIDGE_FEATURES
    """For `ridge`: how many random ReLU features. With 0, it reads the model's own."""
    config: dict[str, Any] = {}
    """For `adapter: peft`: the `peft_type`, and the arguments of its configuration class."""
    start_from: UserPath | None = None
    """Go on from a saved PEFT adapter, or from a stage folder of another run."""
    strategy: Annotated[list[AnyStrategy], OneOrMore] = []
    """What is done against forgetting: one strategy, or several. By default nothing."""
    tasks: dict[str, TrainingConfig] = Field(default_factory=dict)
    """Training settings for this method on one task, by the task's name."""

    @property
    def spec(self) -> AdapterSpec:
        """The traits of the entry's adapter."""
        return ADAPTERS[self.adapter]

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        """Reject settings and strategies that do not fit the adapter, or a missing `peft_type`."""
        spec = self.spec
        takes_config = "config" in spec.settings
        for key in self.given():
            if key in spec.unused_training or (
                key in _ADAPTER_SETTINGS and key not in spec.settings
            ):
                advice = "Give PEFT's setting in `config`" if takes_config else "Remove it"
                raise config_error(f"has no effect on `{self.adapter}`. {advice}.", key)
        if self.smoothing and self.sampling == "uniform":
            raise config_error("has no effect with `sampling: uniform`. Remove it.", "smoothing")
        if takes_config and not (self.start_from or "peft_type" in self.config):
            raise config_error("needs a `peft_type`, as in `{peft_type: VERA, r: 64}`.", "config")
        refuse_clashes(spec, self.strategy)
        return self

    def options(self) -> dict[str, Any]:
        """Return the adapter's settings; with `start_from`, only those that were written."""
        keys = [key for key in self.spec.settings if key != "start_from"]
        return {
            key: getattr(self, key) for key in keys if not self.start_from or key in self.given()
        }

    def strategies(self) -> tuple[StrategySettings, ...]:
        """Return the method's strategies, leaving out `sequential`, which does nothing."""
        return tuple(strategy for strategy in self.strategy if strategy.name != "sequential")

    def training(self) -> dict[str, Any]:
        """Return the training settings that this entry sets explicitly."""
        return {
            key: value for key, value in self.given().items() if key in TrainingConfig.model_fields
        }


@dataclass(frozen=True)
class UsersUpdate:
    """A user's `curlora.LayerUpdate`, as a method names it.

    Args:
        code: The class.
        arguments: The method's settings that go to the constructor.
        withheld: The names of the method's other settings, which curlora reads itself.
    """

    code: UserClass
    arguments: dict[str, Any]
    withheld: tuple[str, ...]


class UsersEntry(MethodEntry):
    """An entry of `methods` whose `adapter` is a user's class, and takes any further settings."""

    adapter: str
    update: InstanceOf[UsersUpdate] = Field(exclude=True)

    @property
    def spec(self) -> AdapterSpec:
        """The traits that all users' adapters have."""
        return USERS_UPDATE

    @model_validator(mode="before")
    @classmethod
    def _set_arguments_aside(cls, value: Any, info: ValidationInfo) -> Any:
        """Move the class, and the settings that are meant for its constructor, into `update`."""
        if isinstance(value, cls):
            return value
        block = value if isinstance(value, dict) else {"adapter": value}
        code = UserClass.read(
            block["adapter"], (info.context or {}).get("folder", Path()), "adapter"
        )
        if code.name in (*ADAPTERS, EXTERNAL.name):
            raise config_error(
                f"`{code.name}` is a name of curlora's. Rename the class.", "adapter"
            )
        general = MethodEntry.model_fields.keys() - _ADAPTER_SETTINGS
        read_here = general | {"target_modules", "start_from"}
        settings = {key: item for key, item in block.items() if key in read_here}
        arguments = {key: item for key, item in block.items() if key not in read_here}
        require_plain_arguments(arguments)
        update = UsersUpdate(code, arguments, tuple(settings))
        return settings | {"adapter": code.name, "update": update}


def entry_class(value: Any) -> type[MethodEntry]:
    """Return the class that validates an entry of `methods`, as it was written."""
    adapter = value.get("adapter") if isinstance(value, dict) else value
    return UsersEntry if names_users_class(adapter) else MethodEntry


def _read_method(value: Any, info: ValidationInfo) -> MethodEntry:
    adapter = value.get("adapter") if isinstance(value, dict) else value
    if isinstance(adapter, str) and adapter.endswith(".py"):
        raise config_error(f"name the class in that file too, as in `{adapter}:Mine`.")
    return entry_class(value).model_validate(value, context=info.context)


_FILE_AND_CLASS = {"type": "string", "pattern": ":"}
_USERS_ENTRY = {
    "type": "object",
    "required": ["adapter"],
    "properties": {"adapter": _FILE_AND_CLASS},
}
_Written = MethodEntry | Annotated[Any, WithJsonSchema({"anyOf": [_FILE_AND_CLASS, _USERS_ENTRY]})]
AnyMethod = Annotated[MethodEntry, BeforeValidator(_read_method, json_schema_input_type=_Written)]


@dataclass(frozen=True)
class Method:
    """One column of the results: no sweep is left, and every task's settings are resolved.

    Args:
        adapter: The adapter's name.
        training: The training settings for each task, by name.
        unused_settings: For each task, the training settings that it does not use, and why.
        name: What results call the method.
        family: The name without the swept settings, which the variants of one sweep share.
        options: The adapter's settings.
        swept: The value of each swept setting.
        strategies: What is done against forgetting.
        start_from: The folder of the weights that it starts from, if not the base model.
        entry: The position in the experiment's `methods` that it came from.
        layers: The layers that its stored runs adapt, which a further run must adapt too.
        update: The user's own adapter, if it is one. `adapter` is then the name of its class.
    """

    adapter: str
    training: dict[str, TrainingConfig]
    unused_settings: dict[str, dict[str, str]]
    name: str = ""
    family: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    swept: dict[str, Any] = field(default_factory=dict)
    strategies: tuple[StrategySettings, ...] = ()
    start_from: Path | None = None
    entry: int = 0
    layers: set[str] | None = None
    update: UsersUpdate | None = None

    @property
    def spec(self) -> AdapterSpec:
        """The traits of the method's adapter."""
        if self.update:
            return USERS_UPDATE
        if self.options.get("config", {}).get("init_lora_weights") == "corda":
            return CORDA
        return EXTERNAL if self.adapter == EXTERNAL.name else ADAPTERS[self.adapter]

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings for the constructor of a user's own adapter."""
        return self.update.arguments if self.update else {}

    @property
    def plug_ins(self) -> list[PlugIn]:
        """Those of the method's strategies that are the user's own."""
        return [each for each in self.strategies if isinstance(each, PlugIn)]

    @property
    def users_classes(self) -> list[UserClass]:
        """The user's own classes that the method runs, as its adapter or as strategies."""
        return [each.code for each in (self.update, *self.plug_ins) if each]

    @property
    def strategy_specs(self) -> list[StrategySpec]:
        """The traits of each of the method's strategies."""
        return [strategy.spec for strategy in self.strategies]

    @property
    def is_joint(self) -> bool:
        """Whether the method trains all tasks together, in a single stage."""
        return any(spec.one_stage for spec in self.strategy_specs)

    def settings(self) -> dict[str, Any]:
        """Return every setting that has an effect, as plain values, for run.json."""
        training = {task: self.training_settings(task) for task in self.training}
        start = {"start_from": self.start_from.name} if self.start_from else {}
        strategy = [each.summary() for each in self.strategies]
        return {
            "adapter": self.adapter,
            **self.options,
            **start,
            **({"arguments": self.arguments} if self.arguments else {}),
            "strategy": strategy,
            "training": training,
        }

    def training_settings(self, task: str) -> dict[str, Any]:
        """Return the training settings that have an effect on the named `task`, as plain values."""
        training = self.training[task]
        unused = self.spec.unused_training.union(
            training.unused_settings(), self.unused_settings.get(task, ())
        )
        return training.model_dump(exclude=set(unused))
