"""From each row's answer to its record."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from curlora.data.examples import Example
from curlora.engine.failures import require_finite
from curlora.records.types import Predictions


def chosen(examples: Sequence[Example], answers: list[str]) -> Predictions:
    gold = [example.label for example in examples]
    return Predictions(
        examples=[example.id for example in examples],
        predictions=answers,
        gold=gold,
        scores=np.array([a == b for a, b in zip(answers, gold, strict=True)], dtype=float),
        groups=None if examples[0].group is None else [str(e.group) for e in examples],
    )


def classified(examples: Sequence[Example], logits: Tensor, classes: list[str]) -> Predictions:
    logits = require_finite(logits.cpu(), "the logits of the evaluation rows")
    answers = chosen(examples, [classes[index] for index in logits.argmax(1).tolist()])
    return replace(answers, classes=classes, probabilities=logits.softmax(1).numpy())
