"""A strategy as an experiment file gives it, and which ones go together."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from curlora.errors import WHERE_PATHS_START, suggest
from curlora.experiment.base import Count, NotNegative, Positive, Settings, mistake
from curlora.experiment.perplexity import Perplexity


class StrategySettings(Settings):
    name: str

    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "name"}

    def summary(self) -> dict[str, Any]:
        """The settings as plain values."""
        return {"name": self.name, **self.options()}


class Plain(StrategySettings):
    name: Literal["sequential", "joint", "isolated"]


class ReplaySettings(StrategySettings):
    name: Literal["replay"]
    weight: NotNegative = 1.0
    size: Count = 200
    """How many rows the memory holds, over all earlier tasks."""
    batch_size: Count | None = None
    """Rows replayed at each step. By default as many as the step's own."""


class EwcSettings(StrategySettings):
    name: Literal["ewc"]
    weight: NotNegative = 100.0
    rows: Count = 200
    """How many of a task's rows estimate its Fisher information."""


class DistillSettings(StrategySettings):
    name: Literal["distill"]
    weight: NotNegative = 1.0
    temperature: Positive = 2.0


class AnchorSettings(StrategySettings):
    name: Literal["anchor"]
    weight: NotNegative = 1.0
    text: Perplexity | None = None
    """General text, given as for `perplexity`. By default the base model writes it."""
    passages: Count = 128
    length: Annotated[int, Field(ge=2)] = 48
    """Tokens in a passage."""
    batch_size: Count = 2
    """Passages at each step."""

    @model_validator(mode="after")
    def _refuse_measuring_settings(self) -> Self:
        measuring = {"max_tokens", "window", "stride", "after_each_task"}
        for key in measuring.intersection(self.text.given() if self.text else ()):
            raise mistake(f"`{key}` has no effect on an anchor. Remove it.", "text")
        return self

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"text": self.text and self.text.title}


class OrthogonalSettings(StrategySettings):
    name: Literal["orthogonal"]
    weight: NotNegative = 0.5


class PlugIn(StrategySettings):
    """A user's own `curlora.Strategy`. Any further keys go to its constructor."""

    file: SkipJsonSchema[Path | None] = None
    code: SkipJsonSchema[type | None] = Field(None, exclude=True)
    arguments: SkipJsonSchema[dict[str, Any]] = {}

    def options(self) -> dict[str, Any]:
        return self.arguments

    def source(self) -> str:
        """The code whose change makes a run stale."""
        if self.file:
            return self.file.read_text(encoding="utf-8", errors="replace")
        own = [c for c in inspect.getmro(self.code or object) if not _is_library(c)]
        return "\n".join(map(source_of, own))


def _is_library(code: type) -> bool:
    return code.__module__.partition(".")[0] in ("builtins", "abc", "curlora")


def source_of(code: Any) -> str:
    """The source of a class or function or, as in a notebook, what its methods have of one."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        if inspect.isclass(code):
            members = (inspect.unwrap(member) for member in vars(code).values())
            return "\n".join(source_of(m) for m in members if inspect.isfunction(m))
        compiled = getattr(code, "__code__", None)
        constants = [c for c in getattr(compiled, "co_consts", ()) if not inspect.iscode(c)]
        return repr(compiled and (compiled.co_code, compiled.co_names, constants))


BUILT_IN: dict[str, type[StrategySettings]] = {
    **dict.fromkeys(("sequential", "joint", "isolated"), Plain),
    "replay": ReplaySettings,
    "ewc": EwcSettings,
    "distill": DistillSettings,
    "anchor": AnchorSettings,
    "orthogonal": OrthogonalSettings,
}


def _read_strategy(value: Any, info: ValidationInfo) -> StrategySettings:
    block = dict(value) if isinstance(value, dict) else {"name": value}
    name = block.get("name")
    if isinstance(name, str) and name in BUILT_IN:
        return BUILT_IN[name].model_validate(block, context=info.context)
    block.pop("name", None)
    if isinstance(name, type):
        return PlugIn(name=name.__name__, code=name, arguments=block)
    if not isinstance(name, str):
        raise mistake("give a strategy's name or class, or `{name: replay, size: 100}`.")
    file, colon, class_name = name.rpartition(":")
    if not colon:
        raise mistake(
            f'"{name}" is not a strategy. {suggest(name, BUILT_IN)} For one of your own, write '
            "`file.py:Class`."
        )
    path = (info.context or {}).get("folder", Path()) / Path(file).expanduser()
    if not path.is_file():
        raise mistake(f"there is no file {path}. {WHERE_PATHS_START}")
    return PlugIn(name=class_name, file=path, arguments=block)


_Written = (
    str
    | Plain
    | ReplaySettings
    | EwcSettings
    | DistillSettings
    | AnchorSettings
    | OrthogonalSettings
    | dict[str, Any]
)
AnyStrategy = Annotated[
    StrategySettings, BeforeValidator(_read_strategy, json_schema_input_type=_Written)
]

_LOOK_BACK = ("replay", "ewc", "distill", "orthogonal")
_CLASHES = [
    ("joint", (*_LOOK_BACK, "isolated"), "`joint` has no earlier task"),
    ("isolated", _LOOK_BACK, "under `isolated` no task can harm another"),
    ("isolated", ("anchor",), "under `isolated` perplexity is the untouched model's"),
    ("orthogonal", ("ewc",), "`orthogonal` freezes the weights that `ewc` would hold"),
    ("frozen", ("isolated", "anchor"), "`frozen` never changes the model"),
    ("probe", (*_LOOK_BACK, "isolated", "anchor"), "`probe` is fitted in one step"),
]


def refuse_clashes(adapter: str, strategies: list[StrategySettings]) -> None:
    names = [strategy.name for strategy in strategies]
    if len(set(names)) < len(names):
        raise mistake("names a strategy twice. Remove one.", "strategy")
    for first, others, reason in _CLASHES:
        for other in others:
            if first in (adapter, *names) and other in names:
                raise mistake(
                    f"`{first}` with `{other}` has no meaning: {reason}. Remove one.", "strategy"
                )
    if "orthogonal" in names and adapter != "lora":
        raise mistake("`orthogonal` adds a LoRA for each task. Use `adapter: lora`.", "strategy")
    if adapter == "probe" and any(isinstance(strategy, PlugIn) for strategy in strategies):
        raise mistake("`probe` takes no training steps for it to change. Use `frozen`.", "strategy")
