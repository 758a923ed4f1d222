"""A head that is solved in closed form from running sums, so that it needs no earlier rows.

It is ridge regression onto one-hot classes, after a fixed random layer with ReLU, as in RanPAC
(McDonnell et al., 2023). Sums do not depend on the order of their terms, and so nor does the head.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from curlora.model.head import NEVER, Head
from curlora.model.tensors import Tensors, require_finite

_ROWS_AT_ONCE, _BUCKETS = 2048, 1 << 16
_PENALTIES = torch.logspace(-7, 2, 37, dtype=torch.float64)  # times the mean eigenvalue
# Plain cross-validation of this kind overfits few rows. Kim and Gu (2004) recommend this factor.
_COST_OF_FREEDOM = 1.4


@dataclass(frozen=True)
class Sums:
    """All that is kept of the rows, on the CPU. The sums are in float64.

    Args:
        gram: The sum of each row's outer product with itself, of shape (features, features).
        by_class: The sum of each class's rows, of shape (classes, features).
        counts: Each class's rows.
        buckets: Which of 65,536 buckets any row's hash fell into. That counts the distinct rows.
    """

    gram: Tensor
    by_class: Tensor
    counts: Tensor
    buckets: Tensor

    @property
    def distinct_rows(self) -> Tensor:
        """An estimate by linear counting (Whang et al., 1990)."""
        return (
            (-_BUCKETS * (~self.buckets).double().mean().log()).round().minimum(self.counts.sum())
        )


class RidgeHead(Head):
    """A linear head on random features, with the sums from which it is solved.

    Args:
        classes: The class of each output.
        weight: Shape (classes, features).
        bias: Shape (classes,).
        projection: The random layer, of shape (features, width); or None to have none.
        sums: Those of the rows so far.
    """

    projection: Tensor | None

    def __init__(
        self,
        classes: Sequence[str],
        weight: Tensor,
        bias: Tensor,
        projection: Tensor | None,
        sums: Sums,
    ) -> None:
        super().__init__(classes, weight, bias)
        self.register_buffer("projection", projection)
        self.sums = sums

    @classmethod
    def empty(cls, width: int, features: int, random: torch.Generator) -> "RidgeHead":
        """Make a head without rows or classes. With 0 `features`, it has no random layer."""
        projection = torch.randn(features, width, generator=random) / math.sqrt(width)
        size = features or width
        shapes = ((size, size), (0, size), (0,))
        gram, by_class, counts = (torch.zeros(shape, dtype=torch.float64) for shape in shapes)
        sums = Sums(gram, by_class, counts, torch.zeros(_BUCKETS, dtype=torch.bool))
        return cls([], torch.zeros(0, size), torch.zeros(0), projection if features else None, sums)

    @classmethod
    def from_state(cls, classes: Sequence[str], state: Tensors) -> "RidgeHead":
        size = state["weight"].shape[1]
        upper = torch.zeros(size, size, dtype=torch.float64)
        upper.masked_scatter_(_upper_triangle(size), state["gram"])
        sums = Sums(upper + upper.triu(1).T, state["by_class"], state["counts"], state["buckets"])
        return cls(classes, state["weight"], state["bias"], state.get("projection"), sums)

    def state(self) -> Tensors:
        gram = self.sums.gram  # symmetric, so half of it is enough
        return super().state() | vars(self.sums) | {"gram": gram[_upper_triangle(len(gram))]}

    def extended(self, other: Head) -> "RidgeHead":
        return self._with_classes(other.classes)

    def add(
        self, hidden: Tensor, labels: Sequence[str], classes: Sequence[str], hashes: Sequence[int]
    ) -> "RidgeHead":
        """Return this head with more rows in its sums. `solve` then gives it new weights.

        Args:
            hidden: The rows' states, of shape (rows, width).
            labels: Each row's class.
            classes: Classes to have outputs for, in order. They include all `labels`.
            hashes: A hash of each row's text.
        """
        head = self._with_classes(classes).cpu()
        index = {name: number for number, name in enumerate(head.classes)}
        targets, sums = torch.tensor([index[label] for label in labels]), head.sums
        batches = require_finite(hidden, "the features").split(_ROWS_AT_ONCE)
        for states, own in zip(batches, targets.split(_ROWS_AT_ONCE), strict=True):
            features = head._expand(states.double())
            sums.gram.addmm_(features.T, features)
            sums.by_class.index_add_(0, own, features)
        sums.counts.add_(targets.bincount(minlength=len(index)))
        sums.buckets[[value % _BUCKETS for value in hashes]] = True
        # Exactly symmetric, so that a head that is saved and read again goes on just the same.
        sums.gram.copy_(sums.gram.triu() + sums.gram.triu(1).T)
        return head

    def solve(self) -> float:
        """Set the weights from the sums, and return the rows' mean squared error.

        The penalty minimises generalised cross-validation (Golub, Heath and Wahba, 1979). That
        estimates the leave-one-out error, and needs only the sums.
        """
        gram, by_class, counts = self.sums.gram, self.sums.by_class, self.sums.counts
        rows = counts.sum()
        mean, shares = by_class.sum(0) / rows, counts / rows
        # Centring leaves the intercept without a penalty.
        values, vectors = torch.linalg.eigh(gram - rows * mean.outer(mean))
        values, targets = values.clamp(min=0), (by_class - counts.outer(mean)) @ vectors
        penalties = _PENALTIES[:, None] * values.mean().clamp(min=1e-12)
        explained = targets.square().sum(0) * (values + 2 * penalties) / (values + penalties) ** 2
        errors = (counts * (1 - shares)).sum() - explained.sum(1)
        # A repeated row is no new evidence. Counted as such, it would call for no penalty at all.
        used = 1 + _COST_OF_FREEDOM * (values / (values + penalties)).sum(1)
        freedom = self.sums.distinct_rows - used
        scores = torch.where(freedom > 0, errors / freedom**2, torch.inf)
        best = int(scores.argmin()) if scores.isfinite().any() else -1

        weight = targets / (values + penalties[best]) @ vectors.T
        classes = int((counts > 0).sum())
        # Outputs lie between about 0 and 1. This spreads them, so that a softmax tells them apart.
        spread = 2 + 3 * math.log(classes)
        # Least squares would seldom answer a small class. The share itself would overcorrect.
        scale = spread / (classes * shares).where(counts > 0, 1).sqrt()
        assert self.bias is not None
        self.weight.data.copy_(scale[:, None] * weight)
        self.bias.data.copy_(torch.where(counts > 0, scale * (shares - weight @ mean), NEVER))
        return float(errors[best] / rows)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(self._expand(hidden.to(self.weight)))

    def _expand(self, hidden: Tensor) -> Tensor:
        if self.projection is None:
            return hidden
        return linear(hidden, self.projection.to(hidden)).relu()

    def _with_classes(self, classes: Sequence[str]) -> "RidgeHead":
        """Return a copy that also has these classes. It never answers a new one."""
        assert self.bias is not None
        names, sums = [*dict.fromkeys([*self.classes, *classes])], self.sums
        more = (0, len(names) - len(self.classes))
        by_class, counts = pad(sums.by_class, (0, 0, *more)), pad(sums.counts, more)
        return RidgeHead(
            names,
            pad(self.weight.data, (0, 0, *more)),
            pad(self.bias.data, more, value=NEVER),
            self.projection,
            Sums(sums.gram.clone(), by_class, counts, sums.buckets.clone()),
        )


def _upper_triangle(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()
