"""Bring stored predictions up to date with an amendment, without running a model."""

from collections.abc import Collection

import numpy as np

from curlora.data.amendments import Amendment, amended_classes
from curlora.store.measurements import Predictions


def amend_predictions(
    rows: Predictions, amendment: Amendment, retired: Collection[str], kept_ids: Collection[str]
) -> Predictions | None:
    """Return predictions in the new class names, or None if no row or no class is left.

    They are exactly the amended head's after classes were renamed or retired. After a merge or a
    removal, they are still those of the head as it was.

    Args:
        rows: The stored predictions on one split.
        amendment: What has been changed since.
        retired: All the classes that the head no longer predicts.
        kept_ids: The ids of the rows that the split still has. Empty if they are not recorded.
    """
    assert rows.classes and rows.probabilities is not None
    classes = [name for name in amended_classes(rows.classes, [amendment]) if name not in retired]
    gold = list(map(amendment.new_name, rows.gold))
    kept = [
        row
        for row, example in enumerate(rows.examples)
        if gold[row] not in retired
        and rows.gold[row] not in amendment.emptied
        and (not kept_ids or example in kept_ids)
    ]
    if not (kept and classes):
        return None
    new_names = np.array(list(map(amendment.new_name, rows.classes)))
    belongs = new_names[:, None] == np.array(classes)
    # If a retired class took all of a row's probability, the others are equally likely.
    summed = (rows.probabilities[kept].astype(float) @ belongs).clip(min=1e-300)
    probabilities = summed / summed.sum(1, keepdims=True)
    answers = []
    for row, likeliest in zip(kept, probabilities.argmax(1), strict=True):
        answer = amendment.new_name(rows.predictions[row])
        answers.append(answer if answer in classes else classes[likeliest])
    gold = [gold[row] for row in kept]
    return Predictions(
        examples=[rows.examples[row] for row in kept],
        predictions=answers,
        gold=gold,
        scores=np.array([a == b for a, b in zip(answers, gold, strict=True)], dtype=float),
        groups=rows.groups and [rows.groups[row] for row in kept],
        classes=classes,
        probabilities=probabilities.astype(np.float32),
    )
