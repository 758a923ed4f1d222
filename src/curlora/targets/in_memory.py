"""Models that a user has in memory, which are borrowed and left as they were."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.folders import base_files
from curlora.checkpoints.peft_adapter import adapters_disabled
from curlora.checkpoints.saved_adapter import changes_base
from curlora.errors import InputError
from curlora.model.borrowing import borrow
from curlora.model.learner import Learner
from curlora.model.loading import load_tokenizer
from curlora.store.manifest import ModelInfo


@dataclass(frozen=True)
class LoadedModel:
    """A user's causal language model.

    Args:
        network: The Transformers or PEFT model.
        tokenizer: The Transformers tokenizer that it is asked with.
        is_bare: Use the model with its PEFT adapter turned off.
    """

    network: Any
    tokenizer: Any
    is_bare: bool = False

    def __post_init__(self) -> None:
        if not getattr(self.network, "get_output_embeddings", lambda: None)():
            kind = type(self.network).__name__
            raise InputError(f"A {kind} writes no text. Give a causal language model, or a folder.")
        rows = len(self.network.get_input_embeddings().weight)
        if self.tokenizer is not None and rows < len(self.tokenizer):
            raise InputError(
                f"{self.name} knows {rows:,} tokens, and the base's tokenizer has "
                f"{len(self.tokenizer):,}, so the two cannot be compared. Give the model that it "
                "was trained from."
            )
        if not self.is_bare:
            return
        if any(getattr(module, "merged_adapters", ()) for module in self.network.modules()):
            raise InputError("This adapter is merged. Call `unmerge_adapter`, or give `base` too.")
        for config in getattr(self.network, "peft_config", {}).values():
            if changes_base(vars(config)):
                raise InputError("This adapter has changed the model under it. Give `base` too.")

    @classmethod
    def base_of(cls, tuned: Any, base: Any, tokenizer: Any) -> "LoadedModel":
        """Return the base model of a fine-tune that is in memory.

        Args:
            tuned: The fine-tune.
            base: The base model, or None for `tuned` with its PEFT adapter turned off.
            tokenizer: The tokenizer, or None to load it by the base model's name.
        """
        if hasattr(tuned, "get_base_model") and base is tuned.get_base_model():
            base = None  # PEFT put the adapter into that very model
        if base is None and not getattr(tuned, "peft_config", None):
            raise InputError("This model has no adapter to turn off. Give the original as `base`.")
        found = cls(tuned if base is None else base, tokenizer, is_bare=base is None)
        if tokenizer is not None:
            return found
        try:
            return replace(found, tokenizer=load_tokenizer(base_files(found.name)))
        except InputError:
            raise InputError(
                f"The tokenizer of {found.name} was not found. Give `tokenizer`."
            ) from None

    @property
    def name(self) -> str:
        """The folder or Hub id that the model was loaded from, or a placeholder if it has none."""
        return str(self.network.name_or_path or "the model in memory")

    def model_tokenizer(self) -> ModelTokenizer:
        """Return the tokenizer with the model's context length and end tokens, and thinking off."""
        return ModelTokenizer.of(self.tokenizer, None, self.network)

    def model_info(self) -> ModelInfo:
        """Return the model's entry for a manifest, with a hash of its weights as the revision."""
        dtype = str(self.network.dtype).removeprefix("torch.")
        return ModelInfo(name=self.name, revision=self.weights_digest(), dtype=dtype)

    @contextmanager
    def borrowed(self) -> Iterator[Learner]:
        """Yield the model for evaluation, and restore its modes and the random state afterwards."""
        off = adapters_disabled(self.network) if self.is_bare else nullcontext()
        with off, borrow(self.network, self.tokenizer) as model:
            yield Learner.of(model)

    def weights_digest(self) -> str:
        """Return the SHA-256 of the model's weights, without the adapter's if `is_bare`."""
        adapters = set(getattr(self.network, "peft_config", ()))
        weights = hashlib.sha256()
        for name, tensor in self.network.state_dict().items():
            if not (self.is_bare and adapters.intersection(name.split("."))):
                weights.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return weights.hexdigest()
