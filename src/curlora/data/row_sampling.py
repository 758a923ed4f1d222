"""Choose the rows of a sample or of a held-out split, so that each class keeps its share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def sample_by_class(labels: Sequence[str], limit: int | None, method: str, seed: int) -> list[int]:
    """Return the sorted indices of a sample of at most `limit` rows.

    The `method` "first" takes the first rows, and "balanced" takes equally many of each class. Any
    other method keeps the classes' proportions, and includes every class if `limit` allows.
    """
    if method == "first":
        return list(range(len(labels)))[:limit]
    rows_of = defaultdict(list)
    for row, label in enumerate(labels):
        rows_of[label].append(row)
    classes = [rows_of[label] for label in sorted(rows_of)]
    sizes = np.array([len(rows) for rows in classes])
    if method == "balanced":
        share, remainder = divmod(limit or len(labels), len(sizes))
        quotas = np.full(len(sizes), share)
        quotas[:remainder] += 1
        quotas = np.minimum(quotas, sizes.min())
    else:
        quotas = _proportional_quotas(sizes, min(limit or len(labels), len(labels)))
    random = np.random.default_rng(seed)
    kept = [random.permutation(rows)[:quota] for rows, quota in zip(classes, quotas, strict=True)]
    return sorted(np.concatenate(kept).tolist())


def _proportional_quotas(sizes: np.ndarray, limit: int) -> np.ndarray:
    """Return each class's number of rows in a sample of `limit`, in proportion to `sizes`.

    Every class gets at least one row if `limit` allows.
    """
    exact = sizes * limit / sizes.sum()
    minimum = 1 if limit >= len(sizes) else 0
    quotas: np.ndarray = np.maximum(exact.astype(int), minimum)
    while quotas.sum() < limit:
        quotas[np.argmax(exact - quotas)] += 1
    while quotas.sum() > limit:
        quotas[np.argmax(np.where(quotas > 1, quotas - exact, -np.inf))] -= 1
    return quotas


def cluster_rows(texts: Iterable[tuple[str, ...]], groups: Sequence[str] | None) -> np.ndarray:
    """Return a cluster id for each row, so that related rows can stay in the same split.

    Rows are in one cluster if any chain of equal texts (ignoring case and spacing) or equal groups
    links them. The id is the index of the cluster's first row.
    """
    keys = (hash(" ".join(" \0 ".join(row).casefold().split())) for row in texts)
    first = _first_occurrences(keys)
    if groups is None:
        return first

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    by_group = _first_occurrences(hash(group or (row,)) for row, group in enumerate(groups))
    rows = np.arange(len(first))
    ends = (np.concatenate([rows, rows]), np.concatenate([first, by_group]))
    links = coo_array((np.ones(2 * len(rows), dtype=bool), ends), shape=(len(rows), len(rows)))
    return _first_occurrences(connected_components(links, directed=False)[1])


def _first_occurrences(keys: Iterable[int]) -> np.ndarray:
    """Return, for each key, the index at which that key first occurs."""
    hashes = np.fromiter(keys, np.int64)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def pick_held_out(labels: Sequence[str], clusters: np.ndarray, count: int, seed: int) -> set[int]:
    """Return the indices of about `count` rows to hold out, in whole clusters, stratified.

    No class loses all its rows. If every eligible cluster would overshoot, the smallest is
    returned, and if there is no eligible cluster, the result is empty.
    """
    remaining = Counter(labels)
    classes = sorted(remaining)
    quotas = _proportional_quotas(np.array([remaining[name] for name in classes]), count)
    wanted = {
        name: min(int(n), remaining[name] - 1) for name, n in zip(classes, quotas, strict=True)
    }
    missing = sum(wanted.values())
    held: set[int] = set()
    smallest_oversized: list[int] = []
    for cluster in _shuffled_clusters(clusters, seed):
        sizes = Counter(labels[row] for row in cluster)
        if any(size >= remaining[name] for name, size in sizes.items()):
            continue
        useful = sum(min(size, wanted[name]) for name, size in sizes.items())
        if 2 * useful <= len(cluster):  # it would overshoot by more than it fills
            smallest_oversized = min(smallest_oversized or cluster, cluster, key=len)
            continue
        held.update(cluster)
        for name, size in sizes.items():
            remaining[name] -= size
            wanted[name] = max(0, wanted[name] - size)
        missing -= useful
        if not missing:
            break
    return held or set(smallest_oversized)


def _shuffled_clusters(clusters: np.ndarray, seed: int) -> Iterator[list[int]]:
    """Yield the row indices of each cluster, with the clusters in a seeded random order."""
    order = np.argsort(clusters, kind="stable")
    edges = np.append(np.flatnonzero(np.diff(clusters[order], prepend=-1)), len(order))
    for cluster in np.random.default_rng(seed).permutation(len(edges) - 1):
        yield order[edges[cluster] : edges[cluster + 1]].tolist()
