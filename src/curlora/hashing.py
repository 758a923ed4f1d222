"""Digests and random streams that depend on their inputs alone."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A stable hash of values that JSON can hold."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stream_seed(seed: int, *purpose: str | int) -> int:
    """The seed of one random stream, such as `(seed, "mrpc", "order", epoch)`.

    Nothing draws from state that earlier work left, so a run's numbers do not depend on what ran
    before it, nor on where it was interrupted.
    """
    return int(digest(seed, *purpose)[:15], 16)
