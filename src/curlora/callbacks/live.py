"""Safe access to the model that a user's Trainer is training, and checks on that Trainer."""

import json
import math
import re
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from transformers import Trainer

from curlora.callbacks.base_model import differs_from_its_files, load_base
from curlora.checkpoints.peft_adapter import adapters_disabled
from curlora.checkpoints.saved_adapter import changes_base
from curlora.errors import InputError
from curlora.model.borrowing import borrow
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.targets.in_memory import LoadedModel
from curlora.targets.local import LocalTarget

_trained: WeakSet[Any] = WeakSet()  # a notebook may give one model to a second trainer


class LiveModel:
    """Gives `watch` and `protect` a Trainer's model, or its base model, between training steps.

    Creating one raises `InputError` if the setup is unsupported or the base model is unknown.

    Args:
        trainer: A `Trainer`, or a subclass such as TRL's.
        tokenizer: The model's tokenizer, or None for the trainer's `processing_class`.
        name: The function that the user called, for messages.
        base: The base model, if the user gave one: a folder, a Hub id or a model.
    """

    def __init__(self, trainer: Any, tokenizer: Any, name: str, base: Any = None) -> None:
        self.trainer = trainer
        self.name = name
        self._is_base_given = base is not None
        if not isinstance(self.trainer, Trainer):
            raise InputError(f"{name}: was given a {type(trainer).__name__}. Give it the trainer.")
        self.network: Any = trainer.model
        self.progress = terminal_progress() if trainer.is_world_process_zero() else Progress()
        self.has_adapter_only = base is None and _trains_only_an_adapter(self.network)
        """Whether turning the adapter off gives the base, at any step."""
        problem = next(self._unsupported_reasons(), None)
        if problem:
            raise InputError(f"{name}: {problem}")
        if tokenizer is None:
            tokenizer = trainer.processing_class
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{name}: cannot use a {type(tokenizer).__name__}. Give a fast `tokenizer`."
            )
        if tokenizer is not None and len(tokenizer) > _embedding_rows(self.network):
            raise InputError(
                f"{name}: the tokenizer has tokens that the model lacks. Call "
                "`model.resize_token_embeddings(len(tokenizer))`."
            )
        if base is not None:
            base = load_base(base, self.network)
        elif not self.has_adapter_only:
            base = self.network
        self.base = LoadedModel.base_of(self.network, base, tokenizer)
        self._is_own_base = self.base.network is self.network and not self.base.is_bare
        self._was_trained = self.network in _trained or trainer.state.global_step > 0
        self.is_chat = bool(self.base.tokenizer.chat_template)
        self.tokenizer = LoadedModel(self.network, self.base.tokenizer).model_tokenizer()
        self._model = self._wrap_model()

    def release_base(self) -> None:
        """Drop the reference to a separately loaded base model, so that its memory is freed.

        Call this once the base model's outputs have been recorded.
        """
        if self.base.network is not self.network:
            self.base = replace(self.base, network=self.network)

    def say(self, message: str) -> None:
        """Show a message to the user, after the name of the callback. Only rank 0 prints."""
        self.progress.say(f"{self.name}: {message}")

    @property
    def rows_a_step(self) -> int:
        """The effective batch size: the rows in one optimizer step, over all ranks."""
        args = self.trainer.args
        return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)

    @property
    def planned_steps(self) -> int:
        """The number of optimizer steps that the trainer will take, estimated before it starts."""
        args = self.trainer.args
        rows = self.trainer.train_dataset
        if args.max_steps > 0 or not isinstance(rows, Sized):
            return max(1, int(args.max_steps))
        return max(1, math.ceil(math.ceil(len(rows) / self.rows_a_step) * args.num_train_epochs))

    @contextmanager
    def borrowed(self, *, as_base: bool = False) -> Iterator[Learner]:
        """Yield the model under the trainer's autocast, then restore its modes and random state.

        Do not nest these contexts.

        Args:
            as_base: Yield the base model: the one that the user gave, or the model with its adapter
                off. With neither, the model itself is the base, but only before the first step.
        """
        if as_base and self.base.network is not self.network:
            with self.trainer.accelerator.autocast(), self.base.borrowed() as base:
                yield base
            return
        is_off = as_base and self.base.is_bare
        with (
            adapters_disabled(self.network) if is_off else nullcontext(),
            self.trainer.accelerator.autocast(),
            borrow(self.network, None, self._model) as model,
        ):
            yield Learner.of(model)

    @contextmanager
    def target(self, *, as_base: bool = False) -> Iterator[LocalTarget]:
        """Yield the model in training or, if `as_base`, its base model, as a `Target`."""
        with self.borrowed(as_base=as_base) as learner:
            yield LocalTarget(
                self.base.name, None, self.tokenizer, self.is_chat, lambda: nullcontext(learner)
            )

    def begin(self) -> None:
        """Check the model again as training starts, since the trainer may have patched it.

        Raises `InputError` if weights were unfrozen since, or if the model that was taken for the
        base already holds this run's training.
        """
        self._model = self._wrap_model()
        if self.has_adapter_only and not _trains_only_an_adapter(self.network):
            raise InputError(
                f"{self.name}: weights were unfrozen after it was called. Call it last."
            )
        if self._is_own_base and self._resumes_from_itself():
            raise InputError(
                f"{self.name}: the model has this run's training in it, so its base is unknown. "
                "Load the base model: `resume_from_checkpoint` brings the trained weights."
            )
        _trained.add(self.network)

    def _resumes_from_itself(self) -> bool:
        """Return whether a resumed run's model held that run's training before it was resumed.

        It did if it was trained earlier in this process, or loaded from a checkpoint of this run.
        """
        state = self.trainer.state
        file = Path(self.base.name, "trainer_state.json")
        if not (state.global_step and file.is_file()):
            return bool(state.global_step and self._was_trained)
        # A base may well be a checkpoint of another run, whose logs differ.
        logs = json.loads(file.read_bytes())["log_history"]
        return self._was_trained or logs == state.log_history[: len(logs)]

    def _wrap_model(self) -> LanguageModel:
        """Wrap the network as a `LanguageModel`, running the trial passes that `borrow` needs."""
        # In a context of its own, as autocast keeps using weights that it cast without gradients.
        with (
            self.trainer.accelerator.autocast(),
            borrow(self.network, self.base.tokenizer) as model,
        ):
            return model

    def _unsupported_reasons(self) -> Iterator[str]:
        """Yield a message for each reason why this trainer or its model cannot be used."""
        trainer = self.trainer
        network = self.network
        afterwards = "Train without it, and use `curlora diff` and `curlora repair` afterwards."
        kind = trainer.accelerator.distributed_type.value
        if trainer.args.deepspeed or trainer.args.fsdp or not re.match("NO$|MULTI_", kind):
            yield f"works with DDP, and not with DeepSpeed, FSDP or XLA. {afterwards}"
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        is_sharded = any(hasattr(weight, "placements") for weight in network.parameters())
        if is_sharded or getattr(parallelism, "non_data_parallel_size", 1) > 1:
            yield f"cannot use a model or rows that are split between processes. {afterwards}"
        if "schedule_free" in trainer.args.optim or "ScheduleFree" in repr(trainer.optimizer):
            yield "`schedule_free` saves other weights than it trains. Use another `optim`."
        if trainer.model_init:
            yield "`model_init` replaces the model as training starts. Give the trainer a `model`."
        if not getattr(network, "can_generate", bool)() or network.config.is_encoder_decoder:
            yield f"needs a causal language model, and this is a {type(network).__name__}."
        if any(c.is_prompt_learning for c in getattr(network, "peft_config", {}).values()):
            yield "does not work with prompt tuning. Use `curlora diff` afterwards."
        if self._is_base_given:
            return
        if any(getattr(module, "merged_adapters", ()) for module in network.modules()):
            yield "the adapter is merged, so the base is unknown. Call `unmerge_adapter`."
        if trainer.state.global_step and not self.has_adapter_only:
            yield "this trainer has changed the base model already. Call it before `train()`."
        if not self.has_adapter_only and (network in _trained or differs_from_its_files(network)):
            yield (
                "this model has been trained since it was loaded, or its adapter has changed it, "
                f"so its base is unknown. Name it, as in `base={network.name_or_path!r}`. To take "
                "the model as it is now for the base, give `base=trainer.model`."
            )


def _embedding_rows(network: Any) -> int:
    return len(network.get_input_embeddings().weight)


def _trains_only_an_adapter(network: Any) -> bool:
    """Return whether all trainable weights belong to PEFT adapters that leave the base as is."""
    configs = getattr(network, "peft_config", {})
    trained = (name for name, weight in network.named_parameters() if weight.requires_grad)
    return (
        bool(configs)
        and not any(changes_base(vars(config)) for config in configs.values())
        and all(configs.keys() & set(name.split(".")) for name in trained)
    )


def require_count(name: str, **arguments: object) -> None:
    """Raise unless each argument of the function `name` is None or a whole number above 0."""
    for key, value in arguments.items():
        if not (value is None or (isinstance(value, int) and value > 0)):
            raise InputError(f"{name}: `{key}` is {value!r}. Give a whole number, 1 or more.")


def require_size(name: str, **arguments: object) -> None:
    """Raise unless each argument of the function `name` is a finite number, 0 or more."""
    for key, value in arguments.items():
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise InputError(f"{name}: `{key}` is {value!r}. Give a number, 0 or more.")
