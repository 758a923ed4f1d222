"""Drift: how far a model's next-token distribution has moved from its base's."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div

from curlora.model.backbone import Backbone
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.log_probs import LOGITS_AT_ONCE
from curlora.model.tensors import require_finite, retry_on_oom
from curlora.progress import Advance, ignore
from curlora.runtime import runtime
from curlora.store.types import Drift

_TOKENS_AT_ONCE = 2048


def drift(
    learner: Learner,
    sequences: Sequence[list[int]],
    last: Sequence[int],
    base: Backbone | None = None,
) -> Tensor:
    """Return KL(base || learner) of next or masked tokens, over the whole vocabulary, in nats.

    Gradients reach the learner and not the base, so this also serves as a loss.

    Args:
        learner: The fine-tuned model.
        sequences: Unpadded token ids.
        last: How many trailing positions, or masks, to measure in each sequence.
        base: The model to compare with. By default the learner with its adapter disabled.
    Returns:
        Tensor of shape (sum(last),).
    """
    model, reference = learner.model, base or learner.model
    with reference.eval_mode(), nullcontext() if base else learner.adapter.disabled():
        target = reference.token_logits(sequences, last)
    logits = model.token_logits(sequences, last)
    return kl_divergence(target.to(logits.device), logits)


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(target || model) for each row of two (rows, outputs) tensors of logits."""
    shared = min(target_logits.shape[-1], logits.shape[-1])  # a fine-tune may have added tokens
    target, own = target_logits[..., :shared].log_softmax(-1), logits.log_softmax(-1)[..., :shared]
    return kl_div(own, target, reduction="none", log_target=True).sum(-1)


@dataclass(frozen=True)
class Reference:
    """All that it takes to give a base model's next-token distributions, once the model is gone.

    Its last hidden states are far smaller than its logits, and lose nothing.

    Args:
        sequences: Unpadded token ids.
        last: How many trailing positions are measured in each.
        hidden: The base model's states there, of shape (sum(last), width).
        output_layer: Its output layer's weight and bias, or None if `hidden` holds logits.
    """

    sequences: list[list[int]]
    last: list[int]
    hidden: Tensor
    output_layer: tuple[Tensor, Tensor | None] | None

    @classmethod
    def of(
        cls,
        base: LanguageModel,
        sequences: list[list[int]],
        last: list[int],
        hidden: Tensor | None = None,
        advance: Advance = ignore,
    ) -> "Reference":
        """Record a base model. Its `hidden` states are computed, unless they are given."""
        layer: Any = base.network.get_output_embeddings()
        bias = None if layer.bias is None else layer.bias.detach()
        if hidden is None:

            def read(rows: range) -> Tensor:
                return _states(base, sequences, last, rows).cpu()

            hidden = torch.cat(runtime().share(read, _batches(sequences), advance))
        return cls(sequences, last, hidden, (layer.weight.detach(), bias))

    def as_logits(self, base: LanguageModel) -> "Reference":
        """Keep float16 log-probabilities instead, for a base whose output layer will change."""
        kept = torch.empty(len(self.hidden), base.vocabulary, dtype=torch.float16)
        size = max(1, LOGITS_AT_ONCE // base.vocabulary)
        with base.eval_mode():
            for part, states in zip(kept.split(size), self.hidden.split(size), strict=True):
                part.copy_(base.logits(states.to(base.device)).log_softmax(1))
        return replace(self, hidden=kept, output_layer=None)

    def measure(self, model: LanguageModel, advance: Advance = ignore) -> Drift:
        """Return a model's drift on each sequence. Logits are held for a few tokens at a time."""
        starts = np.cumsum([0, *self.last])

        def compare(rows: range) -> Tensor:
            own = _states(model, self.sequences, self.last, rows)
            size = max(1, LOGITS_AT_ONCE // model.vocabulary)
            theirs = self.hidden[starts[rows.start] : starts[rows.stop]].split(size)
            with model.eval_mode():
                return torch.cat([*map(partial(self._compare, model), theirs, own.split(size))], 1)

        parts = runtime().share(compare, _batches(self.sequences), advance)
        kl, same = require_finite(torch.cat(parts, 1), "the divergences").double().numpy()
        sums, agreeing = np.add.reduceat(kl, starts[:-1]), np.add.reduceat(same, starts[:-1])
        return Drift(sums, np.array(self.last), kl[starts[:-1]], agreeing)

    def _compare(self, model: LanguageModel, theirs: Tensor, ours: Tensor) -> Tensor:
        """Return each token's divergence, and whether the likeliest token agrees: (2, tokens)."""
        logits, layer = model.logits(ours), self.output_layer
        target = (model.logits_through(*layer, theirs) if layer else theirs).to(logits)
        is_same = target.argmax(1) == logits.argmax(1)
        return torch.stack([kl_divergence(target, logits).clamp(min=0), is_same]).cpu()

    def unchanged(self) -> Drift:
        """Return the base model's own drift, which is none."""
        tokens, none = np.array(self.last), np.zeros(len(self.last))
        return Drift(none, tokens, none, tokens.astype(float))


def _batches(sequences: list[list[int]]) -> list[range]:
    rows, size = range(len(sequences)), max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
    return [rows[start : start + size] for start in rows[::size]]


def _states(
    model: LanguageModel, sequences: list[list[int]], last: list[int], rows: range
) -> Tensor:
    def read(some: Sequence[int]) -> Tensor:
        return model.hidden([sequences[row] for row in some], [last[row] for row in some])

    with model.eval_mode():
        return torch.cat(retry_on_oom(read, rows))
