"""Drift of a model that only lists its likeliest tokens, as a server does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curlora.store.measurements import Drift
from curlora.targets.target import Prompt, Target, TokenLogprobs

_TOP_K = 20  # the most that OpenAI-compatible servers list
_SMALLEST_PROBABILITY = 1e-9  # rounding can leave nothing for the unlisted tokens


@dataclass(frozen=True)
class TopKReference:
    """A base model's likeliest tokens at each position of its own answers.

    Tokens that are not on both models' lists count as one token. The drift is therefore a lower
    bound on the drift over the whole vocabulary.

    Args:
        prompts: What the base model was asked.
        answers: What it answered.
        base: Its log-probabilities on each answer.
    """

    prompts: Sequence[Prompt]
    answers: Sequence[str]
    base: Sequence[TokenLogprobs]

    @classmethod
    def of(cls, base: Target, prompts: Sequence[Prompt], answers: Sequence[str]) -> "TopKReference":
        """Record a base model's likeliest tokens on its answers to some prompts."""
        return cls(prompts, answers, base.logprobs(prompts, answers, top_k=_TOP_K))

    def measure(self, target: Target) -> Drift:
        """Return a model's drift on each of the base model's answers."""
        return self._drift(target.logprobs(self.prompts, self.answers, top_k=_TOP_K))

    def unchanged(self) -> Drift:
        """Return the base model's own drift, which is zero."""
        return self._drift(self.base)

    def _drift(self, tuned: Sequence[TokenLogprobs]) -> Drift:
        """Return the drift from the base model's top-k log-probabilities to those in `tuned`."""
        rows = []
        for before, after in zip(self.base, tuned, strict=True):
            pairs = list(zip(before.top, after.top, strict=True))
            divergences = [top_k_divergence(old, new) for old, new in pairs]
            same_top = sum(_likeliest(old) == _likeliest(new) for old, new in pairs)
            first = divergences[0] if divergences else 0.0
            rows.append((sum(divergences), len(pairs), first, same_top))
        kl, tokens, first_kl, same = map(np.array, zip(*rows, strict=True))
        return Drift(kl, tokens, first_kl, same)


def top_k_divergence(base: Mapping[str, float], tuned: Mapping[str, float]) -> float:
    """Return KL(base || tuned) over the tokens that both list, and one token for all others."""
    shared = [token for token in base if token in tuned]
    before = [math.exp(base[token]) for token in shared]
    after = [math.exp(tuned[token]) for token in shared]
    for probabilities in (before, after):
        probabilities.append(max(1 - sum(probabilities), _SMALLEST_PROBABILITY))
    return max(0.0, sum(p * math.log(p / q) for p, q in zip(before, after, strict=True)))


def _likeliest(logprobs: Mapping[str, float]) -> str:
    return max(logprobs, key=logprobs.__getitem__)
