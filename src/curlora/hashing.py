"""Stable hashes, and the random seeds that derive from them."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Hash values that JSON can hold. The result is the same in every process and version."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stream_seed(seed: int, *purpose: str | int) -> int:
    """Derive the seed of one random stream, such as `(seed, "mrpc", "order", epoch)`.

    No draw depends on state that earlier work left, so a run's numbers do not depend on what ran
    before it, or on where it was interrupted.
    """
    return int(digest(seed, *purpose)[:15], 16)
