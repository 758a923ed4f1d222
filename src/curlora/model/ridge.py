"""A head that is solved in closed form from running sums, so that it needs no earlier rows.

It is ridge regression onto one-hot classes, after a fixed random layer with ReLU, as in RanPAC
(McDonnell et al., 2023). The sums, and so the head, do not depend on the order of the rows.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from curlora.model.head import NEVER, Head
from curlora.model.tensors import Tensors, require_finite

_ROWS_AT_ONCE = 2048
_BUCKETS = 1 << 16
_NO_ROWS = torch.zeros(0, 2, dtype=torch.long)
_PENALTIES = torch.logspace(-7, 2, 37, dtype=torch.float64)  # times the mean eigenvalue
# Plain cross-validation of this kind overfits few rows. Kim and Gu (2004) recommend this factor.
_COST_OF_FREEDOM = 1.4


@dataclass(frozen=True)
class Sums:
    """The sufficient statistics of the training rows for ridge regression, in float64 on the CPU.

    Args:
        gram: The sum of each row's outer product with itself, of shape (features, features).
        by_class: The sum of each class's rows, of shape (classes, features).
        counts: The number of rows in each class.
        buckets: Whether any row's hash fell into each of 65,536 buckets, to count distinct rows.
        rows: Each row's hash and the index of its class, of shape (rows, 2). Rows that an earlier
            release added are not listed.
    """

    gram: Tensor
    by_class: Tensor
    counts: Tensor
    buckets: Tensor
    rows: Tensor

    @property
    def distinct_rows(self) -> Tensor:
        """The number of distinct rows, estimated by linear counting (Whang et al., 1990)."""
        empty_share = (~self.buckets).double().mean()
        estimate = (-_BUCKETS * empty_share.log()).round()
        return estimate.minimum(self.counts.sum())


class RidgeHead(Head):
    """A linear head on random features, with the sums from which it is solved.

    Args:
        classes: The class of each output.
        weight: Shape (classes, features).
        bias: Shape (classes,).
        projection: The random layer, of shape (features, width); or None to have none.
        sums: The statistics of all rows added so far.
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
        """Create a ridge head that has no training rows and no classes yet.

        Args:
            width: The size of the model's hidden state.
            features: The number of random features, or 0 to use the hidden state directly.
            random: Draws the weights of the random layer.
        """
        projection = torch.randn(features, width, generator=random) / math.sqrt(width)
        size = features or width
        shapes = ((size, size), (0, size), (0,))
        gram, by_class, counts = (torch.zeros(shape, dtype=torch.float64) for shape in shapes)
        sums = Sums(gram, by_class, counts, torch.zeros(_BUCKETS, dtype=torch.bool), _NO_ROWS)
        return cls([], torch.zeros(0, size), torch.zeros(0), projection if features else None, sums)

    @classmethod
    def from_state(cls, classes: Sequence[str], state: Tensors) -> "RidgeHead":
        """Rebuild a ridge head from its class names and the tensors that `state` returned."""
        size = state["weight"].shape[1]
        upper = torch.zeros(size, size, dtype=torch.float64)
        upper.masked_scatter_(_upper_triangle(size), state["gram"])
        gram, rows = upper + upper.triu(1).T, state.get("rows", _NO_ROWS)
        sums = Sums(gram, state["by_class"], state["counts"], state["buckets"], rows)
        return cls(classes, state["weight"], state["bias"], state.get("projection"), sums)

    def state(self) -> Tensors:
        """Return the tensors to save: the weights, the random layer and the running sums."""
        gram = self.sums.gram  # symmetric, so half of it is enough
        return super().state() | vars(self.sums) | {"gram": gram[_upper_triangle(len(gram))]}

    def extended(self, other: Head) -> "RidgeHead":
        """Return a copy of this head that also has `other`'s classes, but not `other`'s weights."""
        return self._with_classes(other.classes)

    def add(
        self, hidden: Tensor, labels: Sequence[str], classes: Sequence[str], hashes: Sequence[int]
    ) -> "RidgeHead":
        """Return a copy of this head with rows added to its sums. Call `solve` to refit it.

        Args:
            hidden: The rows' states, of shape (rows, width).
            labels: Each row's class.
            classes: Classes to have outputs for, in order. They include all `labels`.
            hashes: A hash of each row's text.
        """
        head = self._with_classes(classes).cpu()
        rows = head._listed(labels, hashes)
        head._accumulate(hidden, rows[:, 1], sign=1)
        head.sums.buckets[rows[:, 0] % _BUCKETS] = True
        head.sums = replace(head.sums, rows=torch.cat([head.sums.rows, rows]))
        return head

    def never_added(self, labels: Sequence[str], hashes: Sequence[int]) -> list[int]:
        """Return the indices of those of some rows that the sums do not hold, or not so often.

        Args:
            labels: Each row's class, which is one of the head's.
            hashes: Each row's hash, as it was given to `add`.
        """
        sums = self.sums
        listed = Counter(map(tuple, sums.rows.tolist()))
        unlisted = sums.counts - sums.rows[:, 1].bincount(minlength=len(self.classes))
        missing = []
        for index, (value, target) in enumerate(self._listed(labels, hashes).tolist()):
            if listed[value, target]:
                listed[value, target] -= 1
            elif unlisted[target] > 0 and sums.buckets[value % _BUCKETS]:
                unlisted[target] -= 1
            else:
                missing.append(index)
        return missing

    def remove(self, hidden: Tensor, labels: Sequence[str], hashes: Sequence[int]) -> "RidgeHead":
        """Return a copy of this head with rows taken out of its sums. Call `solve` to refit it.

        The arguments are as for `add`. None of the rows may be among those `never_added`.
        """
        head = self._with_classes([]).cpu()
        removed = head._listed(labels, hashes)
        head._accumulate(hidden, removed[:, 1], sign=-1)
        sums = head.sums
        left = Counter(map(tuple, sums.rows.tolist())) - Counter(map(tuple, removed.tolist()))
        rows = torch.tensor([*left.elements()], dtype=torch.long).reshape(-1, 2)
        if len(rows) == sums.counts.sum():  # or else a bucket may hold a row that is not listed
            sums.buckets.zero_()[rows[:, 0] % _BUCKETS] = True
        head.sums = replace(sums, rows=rows)
        return head

    def regrouped(self, names: Mapping[str, str]) -> "RidgeHead":
        """Return a copy of this head with other classes. Call `solve` to refit it.

        Args:
            names: The new name of each class that stays. Classes with one name are merged. A class
                that is left out must have no rows.
        """
        classes = list(dict.fromkeys(names[name] for name in self.classes if name in names))
        sums = self.sums
        belongs = torch.tensor([[names.get(old) == new for old in self.classes] for new in classes])
        belongs = belongs.double().reshape(len(classes), len(self.classes))
        new_index = (torch.arange(len(classes)).double() @ belongs).long()
        rows = torch.stack([sums.rows[:, 0], new_index[sums.rows[:, 1]]], 1)
        sums = replace(
            sums, by_class=belongs @ sums.by_class, counts=belongs @ sums.counts, rows=rows
        )
        weight = torch.zeros_like(sums.by_class, dtype=self.weight.dtype)
        bias = torch.full([len(classes)], NEVER)
        return RidgeHead(classes, weight, bias, self.projection, sums)

    def _listed(self, labels: Sequence[str], hashes: Sequence[int]) -> Tensor:
        """Return each row's hash and the index of its class, of shape (rows, 2)."""
        index = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([hashes, [index[label] for label in labels]], dtype=torch.long).T

    def _accumulate(self, hidden: Tensor, targets: Tensor, sign: int) -> None:
        """Add rows to the sums in place or, with a `sign` of -1, subtract them."""
        sums = self.sums
        batches = require_finite(hidden, "the features").split(_ROWS_AT_ONCE)
        for states, batch_targets in zip(batches, targets.split(_ROWS_AT_ONCE), strict=True):
            features = self._random_features(states.double())
            sums.gram.addmm_(features.T, features, alpha=sign)
            sums.by_class.index_add_(0, batch_targets, features, alpha=sign)
        sums.counts.add_(targets.bincount(minlength=len(self.classes)), alpha=sign)
        # Exactly symmetric, so that a head that is saved and read again goes on just the same.
        sums.gram.copy_(sums.gram.triu() + sums.gram.triu(1).T)

    def solve(self) -> float:
        """Fit the weights by ridge regression on the sums, and return the mean squared error.

        The penalty minimises generalised cross-validation (Golub, Heath and Wahba, 1979). That
        estimates the leave-one-out error, and needs only the sums.
        """
        gram, by_class, counts = self.sums.gram, self.sums.by_class, self.sums.counts
        rows = counts.sum()
        mean = by_class.sum(0) / rows
        shares = counts / rows
        # Centring leaves the intercept without a penalty.
        values, vectors = torch.linalg.eigh(gram - rows * mean.outer(mean))
        values = values.clamp(min=0)
        targets = (by_class - counts.outer(mean)) @ vectors
        penalties = _PENALTIES[:, None] * values.mean().clamp(min=1e-12)
        explained = targets.square().sum(0) * (values + 2 * penalties) / (values + penalties) ** 2
        errors = (counts * (1 - shares)).sum() - explained.sum(1)
        # A repeated row is no new evidence. Counted as such, it would call for no penalty at all.
        used_freedom = 1 + _COST_OF_FREEDOM * (values / (values + penalties)).sum(1)
        residual_freedom = self.sums.distinct_rows - used_freedom
        scores = torch.where(residual_freedom > 0, errors / residual_freedom**2, torch.inf)
        best = int(scores.argmin()) if scores.isfinite().any() else -1

        weight = targets / (values + penalties[best]) @ vectors.T
        classes = int((counts > 0).sum())
        # Outputs lie between about 0 and 1. This spreads them, so that a softmax tells them apart.
        spread = 2 + 3 * math.log(classes)
        # Least squares would seldom predict a small class, so divide by the square root of the
        # class's share. Dividing by the share itself would overcorrect.
        scale = spread / (classes * shares).where(counts > 0, 1).sqrt()
        assert self.bias is not None
        self.weight.data.copy_(scale[:, None] * weight)
        self.bias.data.copy_(torch.where(counts > 0, scale * (shares - weight @ mean), NEVER))
        return float(errors[best] / rows)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map hidden states (rows, width) to logits (rows, classes), through the random layer."""
        return super().forward(self._random_features(hidden.to(self.weight)))

    def _random_features(self, hidden: Tensor) -> Tensor:
        """Apply the random layer and ReLU to hidden states. Without that layer, return them."""
        if self.projection is None:
            return hidden
        return linear(hidden, self.projection.to(hidden)).relu()

    def _with_classes(self, classes: Sequence[str]) -> "RidgeHead":
        """Return a copy of the head that also has outputs for `classes`.

        A new class gets the logit `NEVER`, so it is not predicted until it has been fitted.
        """
        assert self.bias is not None
        names = list(dict.fromkeys([*self.classes, *classes]))
        sums = self.sums
        padding = (0, len(names) - len(self.classes))
        by_class = pad(sums.by_class, (0, 0, *padding))
        counts = pad(sums.counts, padding)
        return RidgeHead(
            names,
            pad(self.weight.data, (0, 0, *padding)),
            pad(self.bias.data, padding, value=NEVER),
            self.projection,
            Sums(sums.gram.clone(), by_class, counts, sums.buckets.clone(), sums.rows),
        )


def _upper_triangle(size: int) -> Tensor:
    """Return a square boolean mask that is True on and above the diagonal."""
    return torch.ones(size, size, dtype=torch.bool).triu()
