"""What is measured with one set of weights, row by row. Every metric is derived from it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

POSITION_ENDS = (4, 16, 32, 128, 512)
"""The token positions at which a window's spans end. One more span holds the rest."""

SHORT_CONTEXT = 32

CUT_SHORT = "cut_short"
"""The measure that is 1 for a reply that reached `max_new_tokens`."""


@dataclass(frozen=True)
class Predictions:
    """A model's answers to one split of a task, row by row.

    Args:
        scores: Each row's score: 1 or 0 for a classification.
        groups: Each row's group. Rows of one group are not independent.
        probabilities: Shape (rows, classes).
        measures: Further numbers for each row, by name.
    """

    examples: list[str]
    predictions: list[str]
    gold: list[str]
    scores: np.ndarray
    groups: list[str] | None = None
    classes: list[str] | None = None
    probabilities: np.ndarray | None = None
    measures: dict[str, np.ndarray] = field(default_factory=dict)

    def first(self, count: int) -> "Predictions":
        """Return only the first `count` rows."""
        if count >= len(self.examples):
            return self
        return Predictions(
            self.examples[:count],
            self.predictions[:count],
            self.gold[:count],
            self.scores[:count],
            self.groups and self.groups[:count],
            self.classes,
            None if self.probabilities is None else self.probabilities[:count],
            {name: values[:count] for name, values in self.measures.items()},
        )

    def without_text(self) -> "Predictions":
        """Return these scores with the predicted and gold texts blanked. Class names stay."""
        if self.classes:
            return self
        blank = [""] * len(self.gold)
        return replace(self, predictions=blank, gold=blank)


@dataclass(frozen=True)
class Windows:
    """Perplexity measurements: each text window's total log-likelihood and scored token count.

    Args:
        log_likelihood_by_position: Shape (windows, spans), split at `POSITION_ENDS`. The first
            release did not record it.
        tokens_by_position: The token counts of the same spans.
    """

    log_likelihood: np.ndarray
    tokens: np.ndarray
    log_likelihood_by_position: np.ndarray | None = None
    tokens_by_position: np.ndarray | None = None

    @property
    def short_context(self) -> "Windows | None":
        """The totals over only the first `SHORT_CONTEXT` tokens of each window.

        None if positions were not recorded, or if no later token was scored.
        """
        sums, counts = self.log_likelihood_by_position, self.tokens_by_position
        spans = POSITION_ENDS.index(SHORT_CONTEXT) + 1
        if sums is None or counts is None or not counts[:, spans:].any():
            return None
        scored = counts[:, :spans].any(1)  # in overlapping windows, they are only context
        return Windows(sums[scored, :spans].sum(1), counts[scored, :spans].sum(1))

    @property
    def perplexity(self) -> float:
        """The perplexity of the whole text: exp of the mean negative log-likelihood per token."""
        return math.exp(-self.log_likelihood.sum() / self.tokens.sum())


@dataclass(frozen=True)
class Drift:
    """The KL divergence of a model from its base, on each prompt or each window of a text.

    Args:
        kl: The sum over the scored tokens of KL(base || model), in nats.
        tokens: How many tokens were scored.
        first_kl: The KL divergence at the first scored token.
        same_top: At how many scored tokens the two models have the same top-1 prediction.
        answer: For a prompt, the answer that the model generated.
        answer_tokens: That answer's length in tokens.
        junk: The sum over the scored tokens of the chance of sampling one that the base model all
            but rules out.
        base_junk: The same sum for the base model itself.
    """

    kl: np.ndarray
    tokens: np.ndarray
    first_kl: np.ndarray
    same_top: np.ndarray
    answer: np.ndarray | None = None
    answer_tokens: np.ndarray | None = None
    junk: np.ndarray | None = None
    base_junk: np.ndarray | None = None


class EvalItem(NamedTuple):
    """One thing to measure: a split of a task, or a text.

    Args:
        kind: `scores` for a task's evaluation rows, `dev` for its held-out training rows,
            `refit` for its evaluation rows under a new head, `upcoming` for those rows just before
            it is trained, and `perplexity` or `drift` for a text.
        name: The task's or text's name.
        key: The hash of everything that the result depends on, if it is to be stored.
    """

    kind: Literal["scores", "dev", "refit", "upcoming", "perplexity", "drift"]
    name: str
    key: str = ""

    @property
    def task(self) -> str | None:
        """The name of the task that is evaluated, or None for perplexity and drift."""
        return None if self.kind in ("perplexity", "drift") else self.name


@dataclass
class Evaluation:
    """Everything that was measured with one set of weights.

    Args:
        predictions: By task.
        windows: By perplexity text.
        dev: By task, on rows held out from training, for choosing between settings.
        drift: By set of prompts, or text.
        refit: By task, with a new head in place of the one that was trained.
        upcoming: For the task that is trained next, if it has classes that its head knows already.
    """

    predictions: dict[str, Predictions] = field(default_factory=dict)
    windows: dict[str, Windows] = field(default_factory=dict)
    dev: dict[str, Predictions] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    refit: dict[str, Predictions] = field(default_factory=dict)
    upcoming: dict[str, Predictions] = field(default_factory=dict)

    def of_kind(self, item: EvalItem) -> Any:
        """Return the dict, such as `predictions`, that holds results of `item`'s kind."""
        name = {"scores": "predictions", "perplexity": "windows"}.get(item.kind, item.kind)
        return getattr(self, name)

    def __contains__(self, item: EvalItem) -> bool:
        return item.name in self.of_kind(item)

    def summary(self) -> dict[str, float]:
        """Return each task's mean score as `score/TASK`, and each text's `perplexity/TEXT`."""
        scores = {f"score/{k}": float(rows.scores.mean()) for k, rows in self.predictions.items()}
        return scores | {f"perplexity/{k}": each.perplexity for k, each in self.windows.items()}
