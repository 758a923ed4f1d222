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
from curlora.store.measurements import Predictions
from curlora.tasks.base import Row, score_answers, score_logits
from curlora.tasks.prompted import PromptedTask


class LabelWordsTask(PromptedTask):
    """A classification task without a head, which predicts the option with the likeliest text."""

    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the settings that training depends on: the prompt's, and each class's words."""
        # The rows' digest ignores how classes are spelled, but here the model trains on that.
        words = data.task.words or {name: name for name in data.classes}
        return super().identity(data) | {"words": words}

    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the settings that scoring depends on: training's, the classes and `normalize`."""
        return cls.identity(data) | {"classes": data.classes, "normalize": data.task.normalize}

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Encode each example as one row: the prompt followed by the correct option's words."""
        rows = []
        for example in examples:
            gold = self._options(example).index(example.label)
            tokens, answer, _ = self.prompts.with_options(example)[gold]
            rows.append(Row(tokens, gold, answer))
        return rows

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Pick each example's likeliest option, and score it 1 if it is the label.

        Also records probabilities, and the log-likelihood of the correct option.
        """
        results = self.map_batches(partial(self._score_options, learner), split.examples, advance)
        scores = [torch.tensor(option_scores) for option_scores, _ in results]
        gold_log_likelihoods = [log_likelihood for _, log_likelihood in results]
        if self.classes:
            predictions = score_logits(split.examples, torch.stack(scores), self.classes)
        else:
            pairs = zip(split.examples, scores, strict=True)
            answers = [example.choices[option_scores.argmax()] for example, option_scores in pairs]
            predictions = score_answers(split.examples, answers)
            predictions.measures["probability"] = np.array([s.softmax(0).max() for s in scores])
        predictions.measures["log_likelihood"] = np.array(gold_log_likelihoods, dtype=float)
        return predictions

    def _score_options(
        self, learner: Learner, examples: Sequence[Example]
    ) -> Iterator[tuple[list[float], float]]:
        """Yield each example's option scores, and the correct option's log-likelihood.

        A score is the option's log-likelihood, divided by its length if `normalize` says so. An
        example without a label gets NaN as the correct option's log-likelihood.
        """
        rows = []
        for example in examples:
            options = self.prompts.with_options(example)
            rows.append([Row(option.tokens, answer=option.answer) for option in options])
        sums = self.log_likelihoods(learner, [row for option_rows in rows for row in option_rows])
        by_example = sums.split([len(option_rows) for option_rows in rows])
        for example, option_rows, likelihoods in zip(examples, rows, by_example, strict=True):
            names = self._options(example)
            gold = float(likelihoods[names.index(example.label)]) if example.label else np.nan
            yield (likelihoods / self._lengths(example, option_rows)).tolist(), gold

    def _options(self, example: Example) -> Sequence[str]:
        """Return the example's answer choices, or the task's classes if the example has none."""
        return example.choices or self.classes

    def _lengths(self, example: Example, rows: list[Row]) -> Tensor:
        """Return the divisor of each option's log-likelihood: 1, or its tokens or characters."""
        lengths = {
            "none": [1] * len(rows),
            "tokens": [row.answer for row in rows],
            "characters": [len(word) for word in self.prompts.words(example)],
        }
        return torch.tensor(lengths[self.data.task.normalize])
