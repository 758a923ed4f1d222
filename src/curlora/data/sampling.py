"""Which rows a `limit` keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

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


def related_rows(texts: Iterable[tuple[str, ...]], groups: Sequence[str] | None) -> np.ndarray:
    """For each row, the first row that it is tied to by equal texts or groups, however loosely."""
    keys = (hash(" ".join(" \0 ".join(row).casefold().split())) for row in texts)
    first = _first_equal(keys)
    if groups is None:
        return first

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    by_group = _first_equal(hash(group or (row,)) for row, group in enumerate(groups))
    rows = np.arange(len(first))
    ends = (np.concatenate([rows, rows]), np.concatenate([first, by_group]))
    links = coo_array((np.ones(2 * len(rows), dtype=bool), ends), shape=(len(rows), len(rows)))
    return _first_equal(connected_components(links, directed=False)[1])


def _first_equal(keys: Iterable[int]) -> np.ndarray:
    _, first, kind = np.unique(np.fromiter(keys, np.int64), return_index=True, return_inverse=True)
    return first[kind]


def hold_out(labels: Sequence[str], related: np.ndarray, count: int, seed: int) -> set[int]:
    """About `count` rows, or none if that cannot be done. Every class keeps a row outside them."""
    left = Counter(labels)
    classes = sorted(left)
    quotas = proportional_quotas(np.array([left[name] for name in classes]), count)
    wanted = {name: min(int(n), left[name] - 1) for name, n in zip(classes, quotas, strict=True)}
    missing = sum(wanted.values())
    held: set[int] = set()
    too_large: list[int] = []
    for unit in _shuffled_units(related, seed):
        sizes = Counter(labels[row] for row in unit)
        if any(size >= left[name] for name, size in sizes.items()):
            continue
        useful = sum(min(size, wanted[name]) for name, size in sizes.items())
        if 2 * useful <= len(unit):  # it would overshoot by more than it fills
            too_large = min(too_large or unit, unit, key=len)
            continue
        held.update(unit)
        for name, size in sizes.items():
            left[name] -= size
            wanted[name] = max(0, wanted[name] - size)
        missing -= useful
        if not missing:
            break
    return held or set(too_large)


def _shuffled_units(related: np.ndarray, seed: int) -> Iterator[list[int]]:
    order = np.argsort(related, kind="stable")
    edges = np.append(np.flatnonzero(np.diff(related[order], prepend=-1)), len(order))
    for unit in np.random.default_rng(seed).permutation(len(edges) - 1):
        yield order[edges[unit] : edges[unit + 1]].tolist()
