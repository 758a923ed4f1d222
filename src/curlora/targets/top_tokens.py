"""Compare models on the few tokens that one of them lists as likeliest, as a server does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curlora.model.log_probs import LOGITS_AT_ONCE
from curlora.model.tensors import require_finite
from curlora.store.measurements import Drift
from curlora.targets.drift import hidden_states
from curlora.targets.local import LocalTarget

UNKNOWN = -1
"""The id of a listed token that the reference has no single token for, and of padding."""
_TINY = 1e-30


@dataclass(frozen=True)
class TopTokens:
    """A model's likeliest tokens at each measured position of some sequences.

    Args:
        sequences: Unpadded token ids.
        last: How many trailing positions are measured in each sequence. It may be 0.
        ids: The listed tokens, likeliest first, of shape (sum(last), k).
        logprobs: The model's log-probability of each, of the same shape.
    """

    sequences: list[list[int]]
    last: list[int]
    ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(
        cls, target: LocalTarget, sequences: list[list[int]], last: list[int], k: int = 20
    ) -> "TopTokens":
        """List a local model's `k` likeliest tokens at the `last` positions of each sequence."""
        tops = [chunk.topk(k) for chunk in _log_probs(target, sequences, last)]
        ids = torch.cat([top.indices for top in tops])
        return cls(sequences, last, ids, torch.cat([top.values for top in tops]))

    def scored_by(self, target: LocalTarget) -> "Scored":
        """Return what another model makes of the listed tokens."""
        listed, others, likeliest = [], [], []
        start = 0
        for log_probs in _log_probs(target, self.sequences, self.last):
            ids = self.ids[start : start + len(log_probs)]
            start += len(log_probs)
            is_known = (ids != UNKNOWN) & (ids < log_probs.shape[1])
            columns = ids.where(is_known, 0)
            listed.append(log_probs.gather(1, columns))
            likeliest.append(log_probs.argmax(1))
            # Summed directly, since 1 minus the listed ones would be lost in rounding.
            log_probs[is_known.nonzero()[:, 0], ids[is_known]] = -torch.inf
            others.append(log_probs.logsumexp(1))
        return Scored(torch.cat(listed), torch.cat(others), torch.cat(likeliest))

    def drift_from(self, reference: "Scored") -> Drift:
        """Return KL(this model || reference) on each sequence, with all unlisted tokens as one."""
        chances = self.logprobs.double().exp() * (self.ids != UNKNOWN)
        rest = (1 - chances.sum(1)).clamp(min=_TINY)
        kl = (chances * (self.logprobs - reference.listed)).sum(1)
        kl = (kl + rest * (rest.log() - reference.others.clamp(min=-70))).clamp(min=0)
        is_first = torch.cat([torch.arange(count) == 0 for count in self.last])
        is_same = self.ids[:, 0] == reference.likeliest
        return Drift(
            self._sums(kl), np.array(self.last), self._sums(kl * is_first), self._sums(is_same)
        )

    def changes(self, reference: "Scored", untuned: "Scored") -> "Changes":
        """Compare how this model, and how the reference, changes the untuned model's logits."""
        weights = (self.logprobs.exp() + reference.listed.exp() + untuned.listed.exp()).double()
        weights = (weights * (self.ids != UNKNOWN)).sqrt()  # so that the runners-up count too
        weights /= weights.sum(1, keepdim=True).clamp(min=_TINY)

        def change(logprobs: Tensor) -> Tensor:
            difference = logprobs - untuned.listed
            return difference - (weights * difference).sum(1, keepdim=True)

        own, expected = change(self.logprobs), change(reference.listed)
        products = (own * own, own * expected, expected * expected)
        return Changes(*(self._sums((weights * each).sum(1)) for each in products))

    def _sums(self, values: Tensor) -> np.ndarray:
        """Return the sum over each sequence of a value that every position has."""
        return np.array([float(part.sum()) for part in values.split(self.last)])


@dataclass(frozen=True)
class Scored:
    """A local model's view of the tokens in a `TopTokens`.

    Args:
        listed: Its log-probability of each listed token, of shape (positions, k).
        others: Its log-probability of all other tokens together, of shape (positions,).
        likeliest: Its own likeliest token, of shape (positions,).
    """

    listed: Tensor
    others: Tensor
    likeliest: Tensor


class Changes(NamedTuple):
    """Sums over each sequence, of products of two models' changes to an untuned model's logits.

    `shared` over `expected` is the slope of a regression of one change on the other. It is 1 if a
    deployed model has all of the reference's fine-tune, and 0 if it has none.

    Args:
        own: The square of the deployed model's change.
        shared: Its change times the reference's.
        expected: The square of the reference's change.
    """

    own: np.ndarray
    shared: np.ndarray
    expected: np.ndarray


def _log_probs(
    target: LocalTarget, sequences: Sequence[list[int]], last: Sequence[int]
) -> Iterator[Tensor]:
    """Yield a model's log-probabilities at the `last` positions, a few positions at a time."""
    rows = [row for row, count in enumerate(last) if count]
    with target.learner() as learner:
        model = learner.language_model
        hidden = hidden_states(model, [sequences[row] for row in rows], [last[row] for row in rows])
        for states in hidden.split(max(1, LOGITS_AT_ONCE // model.vocabulary)):
            with model.eval_mode():
                log_probs = model.logits(states.to(model.device)).float().log_softmax(1)
            yield require_finite(log_probs, "the log-probabilities").cpu().clone()
