"""What the formats that answer in words share: a prompt, and a loss on the answer's tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from curlora.data.examples import Example, TaskData
from curlora.data.tokenization import common_prefix_length, prompt_text, truncate_to_fit
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.model.tensors import require_finite, retry_on_oom
from curlora.tasks.base import Row, Task
from curlora.tasks.dialogue import Chat, PlainText


class PromptedTask(Task):
    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        keys = {"format", "prompt", "chat", "words", "truncate"}
        return data.task.model_dump(mode="json", include=keys, exclude_defaults=True)

    @cached_property
    def dialogue(self) -> PlainText:
        return Chat(self.tokenizer, self.name) if self.data.task.chat else PlainText(self.tokenizer)

    def prompt(self, texts: list[str], example: Example) -> str:
        turns = texts if example.roles else [prompt_text(self.data.task, texts, self.training)]
        return self.dialogue.prompt(turns, example)

    def encode_answers(self, example: Example, answers: Sequence[str], end: list[int]) -> list[Row]:
        """Encode one row for each answer: the prompt, cut to fit, then the answer and `end`."""

        def build(texts: list[str]) -> tuple[list[Row], int]:
            prompt = self.prompt(texts, example)
            # In context: a word's tokens depend on what comes before it, and may reach into it.
            wholes = [
                self.dialogue.tokens(self.dialogue.with_answer(prompt, a)) + end for a in answers
            ]
            start = common_prefix_length(self.dialogue.tokens(prompt), *wholes)
            if start == 0 or any(len(whole) == start for whole in wholes):
                raise InputError(f"{example.where}: the prompt or an answer has no tokens.")
            return [Row(whole, answer=len(whole) - start) for whole in wholes], max(
                map(len, wholes)
            )

        task, training = self.data.task, self.training
        return truncate_to_fit(
            self.tokenizer.raw, task, example, training, build, training.max_length
        )[0]

    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        return learner.model.hidden([row.tokens[:-1] for row in rows], [row.answer for row in rows])

    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        return learner.model.logits(hidden)

    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        return torch.stack([-part.mean() for part in self._log_probs(learner, rows, hidden)])

    def log_likelihoods(self, learner: Learner, rows: Sequence[Row]) -> Tensor:
        """Return the sum of the log-probabilities of each row's answer, with shape (rows,)."""

        def sums(some: Sequence[Row]) -> Tensor:
            parts = self._log_probs(learner, some, self.read(learner, some))
            return torch.stack([part.sum() for part in parts]).cpu()

        with learner.model.eval_mode():
            return require_finite(torch.cat(retry_on_oom(sums, rows)), "the log-likelihoods")

    def _log_probs(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Sequence[Tensor]:
        sequences, counts = [row.tokens for row in rows], [row.answer for row in rows]
        parts: Sequence[Tensor] = learner.model.log_probs_from(hidden, sequences, counts).split(
            counts
        )
        return parts
