"""Drift: how far a model's next-token distribution has moved from its base's."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div

from curlora.model.backbone import Backbone
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import require_finite, retry_on_oom
from curlora.progress import Advance, ignore
from curlora.store.types import Drift

_LOGITS_AT_ONCE, _TOKENS_AT_ONCE = 1 << 23, 4096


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
            hidden = torch.cat([each.cpu() for each in _states(base, sequences, last, advance)])
        return cls(sequences, last, hidden, (layer.weight.detach(), bias))

    def as_logits(self, base: LanguageModel) -> "Reference":
        """Keep float16 log-probabilities instead, for a base whose output layer will change."""
        kept = torch.empty(len(self.hidden), base.vocabulary, dtype=torch.float16)
        size = max(1, _LOGITS_AT_ONCE // base.vocabulary)
        with base.eval_mode():
            for part, states in zip(kept.split(size), self.hidden.split(size), strict=True):
                part.copy_(base.logits(states.to(base.device)).log_softmax(1))
        return replace(self, hidden=kept, output_layer=None)

    def measure(self, model: LanguageModel, advance: Advance = ignore) -> Drift:
        """Return a model's drift on each sequence. Logits are held for a few tokens at a time."""
        own = torch.cat([*_states(model, self.sequences, self.last, advance)])
        parts, size = [], max(1, _LOGITS_AT_ONCE // model.vocabulary)
        with model.eval_mode():
            for theirs, ours in zip(self.hidden.split(size), own.split(size), strict=True):
                logits = model.logits(ours)
                layer = self.output_layer
                target = (model.logits_through(*layer, theirs) if layer else theirs).to(logits)
                is_same = target.argmax(1) == logits.argmax(1)
                parts.append(
                    torch.stack([kl_divergence(target, logits).clamp(min=0), is_same]).cpu()
                )
        kl, same = require_finite(torch.cat(parts, 1), "the divergences").double().numpy()
        starts = np.cumsum([0, *self.last[:-1]])
        sums, agreeing = np.add.reduceat(kl, starts), np.add.reduceat(same, starts)
        return Drift(sums, np.array(self.last), kl[starts], agreeing)

    def unchanged(self) -> Drift:
        """Return the base model's own drift, which is none."""
        tokens, none = np.array(self.last), np.zeros(len(self.last))
        return Drift(none, tokens, none, tokens.astype(float))


def _states(
    model: LanguageModel, sequences: list[list[int]], last: list[int], advance: Advance
) -> Iterator[Tensor]:
    def read(rows: Sequence[int]) -> Tensor:
        with model.eval_mode():
            return model.hidden([sequences[row] for row in rows], [last[row] for row in rows])

    size = max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
    for start in range(0, len(sequences), size):
        rows = range(len(sequences))[start : start + size]
        yield from retry_on_oom(read, rows)
        advance(len(rows))
