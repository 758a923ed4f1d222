"""Which rows a `limit` keeps."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np


def sample_rows(labels: Sequence[str], limit: int | None, how: str, seed: int) -> list[int]:
    """The indices to keep, in file order. Every class keeps a row if `limit` has room for it."""
    if how == "first":
        return list(range(len(labels)))[:limit]
    rows_of = defaultdict(list)
    for row, label in enumerate(labels):
        rows_of[label].append(row)
    classes = [rows_of[label] for label in sorted(rows_of)]
    sizes = np.array([len(rows) for rows in classes])
    if how == "balanced":
        quotas = _equal_quotas(sizes, limit or len(labels))
    else:
        quotas = proportional_quotas(sizes, min(limit or len(labels), len(labels)))
    random = np.random.default_rng(seed)
    kept = [random.permutation(rows)[:quota] for rows, quota in zip(classes, quotas, strict=True)]
    return sorted(np.concatenate(kept).tolist())


def _equal_quotas(sizes: np.ndarray, limit: int) -> np.ndarray:
    quotas = np.full(len(sizes), limit // len(sizes))
    quotas[: limit % len(sizes)] += 1
    return quotas.clip(max=int(sizes.min()))


def proportional_quotas(sizes: np.ndarray, limit: int) -> np.ndarray:
    exact = sizes * limit / sizes.sum()
    quotas: np.ndarray = np.maximum(exact.astype(int), limit >= len(sizes))
    while quotas.sum() < limit:
        quotas[np.argmax(exact - quotas)] += 1
    while quotas.sum() > limit:
        quotas[np.argmax(np.where(quotas > 1, quotas - exact, -np.inf))] -= 1
    return quotas
