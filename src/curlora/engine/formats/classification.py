"""From each row's logits to its record."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from curlora.data.examples import Example
from curlora.engine.failures import require_finite
from curlora.records.types import Predictions


def classified(examples: Sequence[Example], logits: Tensor, classes: list[str]) -> Predictions:
    logits = require_finite(logits.cpu(), "the logits of the evaluation rows")
    chosen = [classes[index] for index in logits.argmax(1).tolist()]
    gold = [example.label for example in examples]
    return Predictions(
        examples=[example.id for example in examples],
        predictions=chosen,
        gold=gold,
        scores=np.array([a == b for a, b in zip(chosen, gold, strict=True)], dtype=float),
        groups=groups_of(examples),
        classes=classes,
        probabilities=logits.softmax(1).numpy(),
    )


def groups_of(examples: Sequence[Example]) -> list[str] | None:
    return None if examples[0].group is None else [str(example.group) for example in examples]
