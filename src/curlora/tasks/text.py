"""The `text` format: train on every token of a corpus, and score its held-out log-likelihood."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from curlora.data.examples import Example, Split, TaskData, batched
from curlora.data.texts import start_tokens
from curlora.data.tokenization import prompt_text
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.progress import Advance, ignore
from curlora.store.measurements import Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.prompted import TokenTask


class TextTask(TokenTask):
    """A language-modelling task, which trains on and scores every token of each text."""

    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the task settings that training depends on, which is only the format's name."""
        return {"format": data.task.format}

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Encode the texts as rows, with several rows for a text longer than `max_length`."""
        return [window for example in examples for window in self._windows(example)]

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Score each text of a split by its mean log-likelihood per token. Nothing is generated."""
        scores = self.map_batches(partial(self._score, learner), split.examples, advance)
        return replace(score_answers(split.examples, [""] * len(split)), scores=np.array(scores))

    def _score(self, learner: Learner, examples: Sequence[Example]) -> list[float]:
        """Return each text's mean log-likelihood per token, over all the text's windows."""
        texts = list(map(self._windows, examples))
        rows = [window for windows in texts for window in windows]
        parts = batched(rows, self.training.eval_batch_size)
        sums = (value for part in parts for value in self.log_likelihoods(learner, part).tolist())
        scores = []
        for windows in texts:
            total = sum(next(sums) for _ in windows)
            scores.append(total / sum(window.answer for window in windows))
        return scores

    def _windows(self, example: Example) -> list[Row]:
        """Cut a text into rows that overlap by one token, so that each token is predicted once."""
        raw = self.tokenizer.raw
        eos = self.tokenizer.pretrained.eos_token_id
        training = self.training
        text = prompt_text(self.data.task, [*example.texts], training)
        end = [] if eos is None else [eos]
        encoding = raw.encode(
            text.strip() if training.strip_text else text, add_special_tokens=False
        )
        # A model without a start token saw each text after the end of another.
        tokens = (start_tokens(raw) or end) + encoding.ids + end
        if min(len(tokens), training.max_length) < 2:
            raise InputError(f"{example.where}: the text, or `max_length`, is under two tokens.")
        starts = range(0, len(tokens) - 1, training.max_length - 1)
        windows = (tokens[start : start + training.max_length] for start in starts)
        return [Row(window, answer=len(window) - 1) for window in windows]
