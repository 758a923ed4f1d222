"""The `label_words` format: the answer is the option whose words the model finds most likely."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curlora.data.examples import Example, Split, TaskData
from curlora.model.learner import Learner
from curlora.progress import Advance, ignore
from curlora.store.types import Predictions
from curlora.tasks.base import Row, score_answers, score_logits
from curlora.tasks.prompted import PromptedTask


class LabelWordsTask(PromptedTask):
    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        # The rows' digest ignores how classes are spelled, but here the model trains on that.
        words = data.task.words or {name: name for name in data.classes}
        return super().identity(data) | {"words": words}

    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        return cls.identity(data) | {"classes": data.classes, "normalize": data.task.normalize}

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        rows = []
        for example in examples:
            gold = self._options(example).index(example.label)
            tokens, answer, _ = self.prompts.with_options(example)[gold]
            rows.append(Row(tokens, gold, answer))
        return rows

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        found = self.map_batches(partial(self._score_options, learner), split.examples, advance)
        scores, gold = [torch.tensor(own) for own, _ in found], [each for _, each in found]
        if self.classes:
            predictions = score_logits(split.examples, torch.stack(scores), self.classes)
        else:
            pairs = zip(split.examples, scores, strict=True)
            predictions = score_answers(
                split.examples, [e.choices[own.argmax()] for e, own in pairs]
            )
            predictions.measures["probability"] = np.array([s.softmax(0).max() for s in scores])
        predictions.measures["log_likelihood"] = np.array(gold, dtype=float)
        return predictions

    def _score_options(
        self, learner: Learner, examples: Sequence[Example]
    ) -> Iterator[tuple[list[float], float]]:
        """Yield each example's scores for its options, and the right one's log-likelihood."""
        options = map(self.prompts.with_options, examples)
        rows = [[Row(each.tokens, answer=each.answer) for each in own] for own in options]
        sums = self.log_likelihoods(learner, [row for own in rows for row in own])
        by_example = sums.split([len(own) for own in rows])
        for example, own, likelihoods in zip(examples, rows, by_example, strict=True):
            names = self._options(example)
            gold = float(likelihoods[names.index(example.label)]) if example.label else np.nan
            yield (likelihoods / self._lengths(example, own)).tolist(), gold

    def _options(self, example: Example) -> Sequence[str]:
        return example.choices or self.classes

    def _lengths(self, example: Example, rows: list[Row]) -> Tensor:
        lengths = {
            "none": [1] * len(rows),
            "tokens": [row.answer for row in rows],
            "characters": [len(word) for word in self.prompts.words(example)],
        }
        return torch.tensor(lengths[self.data.task.normalize])
