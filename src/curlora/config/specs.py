"""The task formats and adapters that exist, and their traits.

Code asks a spec for a trait (`task.spec.has_head`) and never compares names. A spec names its
implementation as a string, so checking an experiment does not import torch. The table of
strategies is in `strategies.py`, beside their settings.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from curlora.config.training import INPUT_SETTINGS, TrainingConfig


@dataclass(frozen=True)
class Spec:
    """A task format, adapter or strategy that an experiment file can name.

    Args:
        name: The name in experiment files. It is stored and hashed, so it never changes.
        impl: The class that implements it, as `module:Class` within the kind's `package`, or with
            the module's full name.
    """

    package: ClassVar[str]
    name: str
    impl: str

    def load(self) -> Any:
        """Import and return the class that implements this format, adapter or strategy."""
        if self.impl.startswith("curlora."):
            return pkgutil.resolve_name(self.impl)
        return pkgutil.resolve_name(f"curlora.{self.package}.{self.impl}")


@dataclass(frozen=True)
class FormatSpec(Spec):
    """A task format: how a row is put to the model, and how the answer is read.

    Args:
        settings: The format-specific keys of `TaskConfig` that it accepts.
        has_head: It trains a classification head, and cannot be scored without one.
        generates: Answers are free text scored by `metric`, and not one of a set of options.
        metric: What it is scored by, unless it generates.
        is_benchmark: It follows lm-evaluation-harness, and so fits a row to the model's context
            whatever `max_length` is.
    """

    package = "tasks"
    settings: tuple[str, ...]
    has_head: bool = False
    generates: bool = False
    metric: str = "accuracy"
    is_benchmark: bool = False

    @property
    def has_labels(self) -> bool:
        """Whether each row has one of a set of options as its answer."""
        return "label" in self.settings

    @property
    def has_answers(self) -> bool:
        """Whether rows have a label or an answer, as opposed to being plain text to learn."""
        return self.has_labels or self.generates


@dataclass(frozen=True, kw_only=True)
class MethodPartSpec(Spec):
    """The base of adapter and strategy specs: rules on which strategies they combine with.

    Args:
        clashes: For each incompatible strategy, by name, the reason.
        no_looking_back: If set, why every strategy that `uses_earlier_stages` is incompatible.
    """

    clashes: Mapping[str, str] = field(default_factory=dict)
    no_looking_back: str | None = None


@dataclass(frozen=True)
class AdapterSpec(MethodPartSpec):
    """The traits of an adapter, such as LoRA, which decides what weights are trained.

    Args:
        settings: The adapter-specific keys of `MethodEntry` that it accepts.
        unused_training: The training settings that have no effect on it.
        trainer: The `Trainer` that fits it, as `module:Class` within `curlora`.
        changes_model: False for a control, which trains only the heads.
        trains_all_weights: It trains the base model's own weights.
        takes_steps: It is fitted by gradient steps, to which a strategy can add a loss.
        starts_from_rows: Its first weights are computed from the first stage's training rows.
    """

    package = "experiment.methods.adapters"
    settings: tuple[str, ...] = ()
    unused_training: frozenset[str] = frozenset()
    trainer: str = "training.trainer:GradientDescent"
    changes_model: bool = True
    trains_all_weights: bool = False
    takes_steps: bool = True
    starts_from_rows: bool = False

    def load_trainer(self) -> Any:
        """Import and return the `Trainer` class that fits this adapter."""
        return pkgutil.resolve_name(f"curlora.{self.trainer}")


_AnySpec = TypeVar("_AnySpec", bound=Spec)


def by_name(*specs: _AnySpec) -> dict[str, _AnySpec]:
    """Return a dict of the given specs, keyed by their names."""
    return {spec.name: spec for spec in specs}


_CLASSES = ("label", "labels", "classes")
_PROMPT = ("prompt", "chat", "truncate")
_CHAT = ("messages", "tools", "replies")
DECODING_SETTINGS = ("max_new_tokens", "stop", "decoding")
FORMATS = by_name(
    FormatSpec("head", "head:HeadTask", (*_CLASSES, "head", "split_by_class"), has_head=True),
    FormatSpec(
        "label_words",
        "label_words:LabelWordsTask",
        (*_CLASSES, *_PROMPT, "words", "choices", "normalize"),
    ),
    FormatSpec(
        "generation",
        "generation:GenerationTask",
        (*_PROMPT, *DECODING_SETTINGS, "answer", "cut_answers", "metric", *_CHAT),
        generates=True,
    ),
    FormatSpec("text", "text:TextTask", (), metric="log_likelihood"),
    FormatSpec("harness_choice", "harness:ChoiceTask", ("label", "choices"), is_benchmark=True),
    FormatSpec("harness_last_word", "harness:LastWordTask", (), is_benchmark=True),
    FormatSpec("harness_gsm8k", "harness:GSM8KTask", (), metric="exact_match", is_benchmark=True),
)

_LOW_RANK = ("rank", "alpha", "target_modules", "start_from")


def _fitted_head(name: str, trainer: str, *settings: str) -> AdapterSpec:
    """Return the spec of a control that only fits heads, with `trainer` and no gradient steps."""
    reason = f"`{name}` is fitted in one step"
    return AdapterSpec(
        name,
        "controls:NoAdapter",
        settings,
        trainer=f"experiment.methods.adapters.controls:{trainer}",
        changes_model=False,
        takes_steps=False,
        unused_training=frozenset(TrainingConfig.model_fields) - INPUT_SETTINGS,
        clashes=dict.fromkeys(("isolated", "anchor"), reason),
        no_looking_back=reason,
    )


ADAPTERS = by_name(
    AdapterSpec(
        "frozen",
        "controls:NoAdapter",
        changes_model=False,
        unused_training=frozenset({"learning_rate"}),
        clashes=dict.fromkeys(("isolated", "anchor"), "`frozen` never changes the model"),
    ),
    _fitted_head("probe", "LogisticFit"),
    _fitted_head("ridge", "RidgeFit", "features"),
    AdapterSpec("lora", "low_rank:LoRA", (*_LOW_RANK, "init")),
    AdapterSpec(
        "curlora", "low_rank:CURLoRA", (*_LOW_RANK, "sampling", "smoothing", "replacement")
    ),
    AdapterSpec("full", "curlora.checkpoints.full:Full", ("start_from",), trains_all_weights=True),
    AdapterSpec(
        "peft", "curlora.checkpoints.peft_adapter:GenericPeftAdapter", ("config", "start_from")
    ),
)

EXTERNAL = AdapterSpec(
    "checkpoints", "controls:NoAdapter", unused_training=frozenset({"learning_rate"})
)
"""The placeholder adapter of checkpoints trained elsewhere. An experiment file cannot name it."""

USERS_UPDATE = AdapterSpec("FILE.py:Class", "users_adapter:UsersAdapter", ("target_modules",))
"""The adapter that puts a user's `curlora.LayerUpdate` on each target layer."""

CORDA = replace(ADAPTERS["peft"], impl="corda:CorDA", starts_from_rows=True)
"""What `adapter: peft` stands for if its `config` has `init_lora_weights: corda`."""


def is_control(adapter: object) -> bool:
    """Return whether `adapter` names a control: an adapter that trains only the heads."""
    return any(spec.name == adapter and not spec.changes_model for spec in ADAPTERS.values())
