"""Fold a LoRA into the weights while it is measured, which saves its own products at each step."""

import torch
from torch import nn

from curlora.checkpoints.saved_adapter import SavedAdapter
from curlora.model.learner import Learner

_SMALLEST_WIDTH = 256  # in a narrower model, loading the base again costs more than is saved


def fold_if_exact(learner: Learner) -> None:
    """Merge a plain adapter into float32 weights, which changes the outputs only as rounding does.

    In any other precision, merging would round the update. The base model's weights cannot be
    restored exactly, so the adapter is marked as altering them, and they are loaded again.
    """
    adapter = learner.adapter
    if not isinstance(adapter, SavedAdapter) or adapter.alters_base_weights:
        return
    if adapter.options["config"].get("lora_bias"):  # the layer may have no bias to take it
        return
    network = learner.model.network
    # Drift still reads the base model's output layer, which may share the embeddings' weight.
    spares_ends = isinstance(network.get_output_embeddings(), nn.Linear) and isinstance(
        network.get_input_embeddings(), nn.Embedding
    )
    is_exact = all(w.dtype == torch.float32 and not w.is_meta for w in network.parameters())
    is_finite = all(weight.isfinite().all() for weight in adapter.state().values())
    if spares_ends and is_exact and is_finite and learner.model.width >= _SMALLEST_WIDTH:
        adapter.alters_base_weights = True
        adapter.merge()
