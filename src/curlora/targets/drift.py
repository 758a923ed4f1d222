"""Drift: how far a model's next-token distribution has moved from its base's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from curlora.model.language_model import LanguageModel
from curlora.model.log_probs import LOGITS_AT_ONCE
from curlora.model.tensors import require_finite, retry_on_oom
from curlora.progress import Advance, ignore
from curlora.runtime import runtime
from curlora.store.measurements import Drift
from curlora.training.divergence import kl_divergence

_TOKENS_AT_ONCE = 2048
_RULED_OUT = 1e-4  # the base model's chance of a token, below which sampling it is junk
_MEANT = 0.05  # the fine-tune's chance of a token, above which it is a choice and not an accident


@dataclass(frozen=True)
class Reference:
    """A base model's recorded next-token distributions, for measuring drift once it is unloaded.

    They are kept as last hidden states and the output layer. That is far smaller than the logits,
    and loses nothing.

    Args:
        sequences: Unpadded token ids.
        last: How many trailing positions are measured in each sequence.
        hidden: The base model's hidden states at those positions, of shape (sum(last), width).
        output_layer: The output layer's weight and bias, or None if `hidden` holds logits.
    """

    sequences: list[list[int]]
    last: list[int]
    hidden: Tensor
    output_layer: tuple[Tensor, Tensor | None] | None

    @classmethod
    def of(
        cls, base: LanguageModel, sequences: list[list[int]], last: list[int], hidden: Tensor
    ) -> "Reference":
        """Return a reference made of a base model's hidden states and its output layer.

        Args:
            base: The base model. Its output layer is referred to, and is only copied if adapted.
            sequences: Unpadded token ids.
            last: How many trailing positions are measured in each sequence.
            hidden: What `hidden_states` returned for these arguments.
        """
        layer: Any = base.network.get_output_embeddings()
        if not isinstance(layer, nn.Linear):  # an adapter wraps it, so `weight` is not all of it
            with base.eval_mode():
                basis = torch.eye(base.width, dtype=base.network.dtype, device=base.device)
                offset = layer(torch.zeros_like(basis[:1]))
                return cls(sequences, last, hidden, ((layer(basis) - offset).T, offset[0]))
        bias = None if layer.bias is None else layer.bias.detach()
        return cls(sequences, last, hidden, (layer.weight.detach(), bias))

    def as_logits(self, base: LanguageModel) -> "Reference":
        """Return a copy that holds float16 log-probabilities in place of hidden states.

        Use this if training may change the output layer of `base`.
        """
        kept = torch.empty(len(self.hidden), base.vocabulary, dtype=torch.float16)
        size = max(1, LOGITS_AT_ONCE // base.vocabulary)
        with base.eval_mode():
            for part, states in zip(kept.split(size), self.hidden.split(size), strict=True):
                part.copy_(base.logits(states.to(base.device)).log_softmax(1))
        return replace(self, hidden=kept, output_layer=None)

    def reworded(
        self, questions: Sequence[list[int]], skips_first: Sequence[bool], skips_last: bool
    ) -> "Reference":
        """Return a reference with the same answers, for a fine-tune that reads other prompts.

        Args:
            questions: For each sequence, the tokens that come before the first measured position.
            skips_first: For each, whether its question already holds the answer's first token.
            skips_last: Whether to leave out the last position of each.
        """
        sequences, last = [], []
        kept: list[int] = []
        starts = np.cumsum([0, *self.last])
        for row, (sequence, count) in enumerate(zip(self.sequences, self.last, strict=True)):
            answer = sequence[len(sequence) - count + 1 :]
            first = int(skips_first[row])
            end = max(first + 1, count - int(skips_last))
            sequences.append([*questions[row], *answer[first : end - 1]])
            last.append(end - first)
            kept += range(starts[row] + first, starts[row] + end)
        return replace(self, sequences=sequences, last=last, hidden=self.hidden[kept])

    def measure(
        self,
        model: LanguageModel,
        advance: Advance = ignore,
        sampling: Mapping[str, Any] | None = None,
    ) -> Drift:
        """Return KL(base || model), top-token agreement and the chance of junk on each sequence.

        Logits are held in memory for only a few tokens at a time.

        Args:
            model: The fine-tune.
            advance: Reports progress.
            sampling: Its own sampling settings, if they may give more junk than temperature 1.
        """
        starts = np.cumsum([0, *self.last])

        def compare(rows: range) -> Tensor:
            tuned_states = _batch_hidden_states(model, self.sequences, self.last, rows)
            size = max(1, LOGITS_AT_ONCE // model.vocabulary)
            base_states = self.hidden[starts[rows.start] : starts[rows.stop]].split(size)
            compare_chunk = partial(self._compare, model, sampling)
            with model.eval_mode():
                return torch.cat(list(map(compare_chunk, base_states, tuned_states.split(size))), 1)

        parts = runtime().share(compare, _batches(self.sequences), advance)
        by_token = require_finite(torch.cat(parts, 1), "the divergences").double().numpy()
        kl, same, junk, base_junk = np.add.reduceat(by_token, starts[:-1], axis=1)
        first_kl = by_token[0, starts[:-1]]
        return Drift(kl, np.array(self.last), first_kl, same, junk=junk, base_junk=base_junk)

    def _compare(
        self,
        model: LanguageModel,
        sampling: Mapping[str, Any] | None,
        base_states: Tensor,
        tuned_states: Tensor,
    ) -> Tensor:
        """Return each token's KL, top-token agreement, and both chances of junk: (4, tokens)."""
        logits = model.logits(tuned_states)
        layer = self.output_layer
        target = (model.logits_through(*layer, base_states) if layer else base_states).to(logits)
        is_same = target.argmax(1) == logits.argmax(1)
        base_chances = target.softmax(1)
        is_ruled_out = base_chances < _RULED_OUT
        junk = _chance_of_junk(logits, is_ruled_out)
        if sampling:
            junk = junk.maximum(_chance_of_junk(_as_sampled(logits, sampling), is_ruled_out))
        base_junk = (base_chances * is_ruled_out).sum(1)
        kl = kl_divergence(target, logits).clamp(min=0)
        return torch.stack([kl, is_same, junk, base_junk]).cpu()

    def unchanged(self) -> Drift:
        """Return the base model's drift from itself: zero KL, and the same top token everywhere."""
        tokens = np.array(self.last)
        zeros = np.zeros(len(self.last))
        return Drift(zeros, tokens, zeros, tokens.astype(float))


def _chance_of_junk(logits: Tensor, is_ruled_out: Tensor) -> Tensor:
    """Return each row's chance of sampling by accident a token that the base model rules out."""
    shared = min(logits.shape[1], is_ruled_out.shape[1])  # a fine-tune may have added tokens
    chances = logits.softmax(1)[:, :shared]
    return (chances * (is_ruled_out[:, :shared] & (chances < _MEANT))).sum(1)


def _as_sampled(logits: Tensor, sampling: Mapping[str, Any]) -> Tensor:
    """Return the logits that Transformers' `generate` samples from, under these settings."""
    scores: Any = logits / sampling["temperature"]
    no_tokens: Any = None  # these filters do not look at the text so far
    if sampling["top_k"]:
        scores = TopKLogitsWarper(sampling["top_k"])(no_tokens, scores)
    if sampling["top_p"] < 1:
        scores = TopPLogitsWarper(sampling["top_p"])(no_tokens, scores)
    if sampling["min_p"]:
        scores = MinPLogitsWarper(sampling["min_p"])(no_tokens, scores)
    return torch.as_tensor(scores)


def hidden_states(
    model: LanguageModel, sequences: list[list[int]], last: list[int], advance: Advance = ignore
) -> Tensor:
    """Return a model's final-layer hidden states, on the CPU, of shape (sum(last), width).

    Args:
        model: The model to run. Under torchrun, the ranks share the batches.
        sequences: Unpadded token ids.
        last: How many trailing positions to keep of each sequence.
        advance: Reports progress.
    """

    def read(rows: range) -> Tensor:
        return _batch_hidden_states(model, sequences, last, rows).cpu()

    return torch.cat(runtime().share(read, _batches(sequences), advance))


def _batches(sequences: list[list[int]]) -> list[range]:
    """Split the sequences' indices into ranges of about `_TOKENS_AT_ONCE` tokens at most."""
    rows = range(len(sequences))
    size = max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
    return [rows[start : start + size] for start in rows[::size]]


def _batch_hidden_states(
    model: LanguageModel, sequences: list[list[int]], last: list[int], rows: range
) -> Tensor:
    """Return the trailing hidden states of the sequences in `rows`, retrying if out of memory."""

    def read(batch: Sequence[int]) -> Tensor:
        return model.hidden([sequences[row] for row in batch], [last[row] for row in batch])

    with model.eval_mode():
        return torch.cat(retry_on_oom(read, rows))
