"""Evaluate a model that a user holds in memory, and leave it exactly as it was."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from curlora.adapter.sampling import prevent_repacking
from curlora.data.model_files import position_limit
from curlora.errors import InputError
from curlora.model.attention import use_packed_attention
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import seeded


@contextmanager
def borrow(
    network: Any, tokenizer: Any, earlier: LanguageModel | None = None
) -> Iterator[LanguageModel]:
    """Temporarily wrap a user's in-memory model as a `LanguageModel`, for evaluation.

    Nothing is frozen. Batches are packed only if a trial batch gives the same hidden states packed
    as padded, since a trainer may have patched the layers. On exit, the attention implementation,
    every module's training mode and all random state are restored, so training goes on exactly as
    it would have.

    Args:
        network: A Transformers causal language model, with or without a PEFT adapter.
        tokenizer: The model's tokenizer.
        earlier: What an earlier call yielded for this network, to avoid repeating the trials.
    Yields:
        The model, in evaluation mode.
    """
    modes = {module: module.training for module in network.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    if hasattr(network, "get_base_model"):
        settings = network.active_peft_config
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise InputError("A prompt-tuned model cannot be evaluated in memory. Give its folder.")
        network = network.get_base_model()  # which holds the adapter's layers
    config = network.config
    text_config = config.get_text_config()
    attention = config._attn_implementation_internal  # its setter would reach sub-configurations
    # With this on, a mixture of experts computes its balancing loss, which fails in generation.
    routing = (
        {"output_router_logits": True} if vars(text_config).get("output_router_logits") else {}
    )
    vars(text_config).update(dict.fromkeys(routing, False))
    repacking = [m for m in modes if getattr(m, "support_avx512bf16_for_cpu", False)]
    prevent_repacking(network)
    try:
        with seeded(0, network.device):
            network.eval()
            model = earlier or LanguageModel(
                network, tokenizer, position_limit(network.config.to_dict())
            )
            if earlier:
                packs = model.packs and use_packed_attention(network)
            else:
                packs = _try_packing(model)
            if not packs:
                config._attn_implementation_internal = attention
                model.packs = False
            yield model
    finally:
        config._attn_implementation_internal = attention
        vars(text_config).update(routing)
        for module in repacking:
            module.support_avx512bf16_for_cpu = True
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, was_training in modes.items():
            module.training = was_training


def _try_packing(model: LanguageModel) -> bool:
    """Turn packing on, and return whether a trial batch's hidden states match the padded ones."""
    trial = [[5, 6, 7], [8, 9]]
    with model.eval_mode():
        padded = model.hidden(trial).float()
        model.packs = use_packed_attention(model.network)
        try:
            error = (model.hidden(trial).float() - padded).norm() / padded.norm()
            model.hidden([[5]])  # as in generation, once one row is left
        except Exception:  # a patched layer may fail in any way
            return False
    is_exact = model.network.dtype == torch.float32 and not torch.is_autocast_enabled(
        model.device.type
    )
    return model.packs and bool(error < (1e-4 if is_exact else 3e-2))
