"""Put the suite's prompts to a model, and mark its replies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from curlora.data.examples import Example, Split, TaskData
from curlora.data.model_tokenizer import ModelTokenizer
from curlora.data.prompts import Prompts
from curlora.model.backbone import Backbone
from curlora.model.generation import generate
from curlora.model.learner import Adapter, Learner
from curlora.model.tensors import each_row
from curlora.progress import Advance, ignore
from curlora.store.types import CUT_SHORT, Predictions
from curlora.suite.checks import CHECKS, VERSION, Reply
from curlora.tasks.base import Row, score_answers
from curlora.tasks.prompted import PromptedTask

# Drift and one of the checks read the same replies. An adapter stands for one set of weights here.
_replies: WeakKeyDictionary[Adapter, dict[tuple[str, int], list[Reply]]] = WeakKeyDictionary()


class CheckTask(PromptedTask):
    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        task = data.task
        return {"check": [task.name, VERSION, task.chat, task.max_new_tokens, task.stop]}

    @cached_property
    def _thinks(self) -> bool:
        return self.name in CHECKS and CHECKS[self.name].thinks

    @cached_property
    def prompts(self) -> Prompts:
        own = self.tokenizer
        arguments = own.template_arguments | {"enable_thinking": True}
        thinking = (
            ModelTokenizer(own.pretrained, own.max_length, own.end_tokens, arguments)
            if self._thinks
            else own
        )
        return Prompts(self.data, self.training, thinking)

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        return [Row(self.question(example)) for example in examples]

    def question(self, example: Example) -> list[int]:
        """Encode a prompt with whatever precedes an answer, so that no model stops to think."""
        return super().question(example) + self._lead

    @cached_property
    def _lead(self) -> list[int]:
        dialogue = self.prompts.dialogue
        return [] if self._thinks or not dialogue.lead.strip() else dialogue.tokens(dialogue.lead)

    def validate(self, model: Backbone) -> list[str]:
        self.encoded(self.data.eval)
        return []

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        replies, mark = self.ask(learner, split, advance), CHECKS[self.name].mark
        marks = [mark(r, list(e.answers)) for r, e in zip(replies, split.examples, strict=True)]
        measures = {
            CUT_SHORT: np.array([not reply.has_ended for reply in replies], dtype=float),
            "tokens": np.array([len(reply.tokens) for reply in replies], dtype=float),
        }
        answers = score_answers(split.examples, [reply.text for reply in replies])
        return replace(answers, scores=np.array(marks, dtype=float), measures=measures)

    def ask(self, learner: Learner, split: Split, advance: Advance = ignore) -> list[Reply]:
        """Return the model's greedy reply to each prompt."""
        task, known = self.data.task, _replies.setdefault(learner.adapter, {})
        if (key := (f"{split.digest} {self._thinks}", task.max_new_tokens)) not in known:
            ends: Any = self.prompts.dialogue.end_tokens
            write = partial(
                generate,
                learner.language_model,
                max_new_tokens=task.max_new_tokens,
                end_tokens=ends,
                stop_strings=task.stops,
            )
            prompts = [row.tokens for row in self.encoded(split)]
            written = self.map_batches(partial(each_row, write), prompts, advance)
            known[key] = list(map(self._read, written))
        return known[key]

    def _read(self, tokens: list[int]) -> Reply:
        dialogue, has_ended = self.prompts.dialogue, len(tokens) < self.data.task.max_new_tokens
        if self._thinks:
            text = self.tokenizer.raw.decode(tokens, skip_special_tokens=False)
            return Reply(tokens, dialogue.thought(text), text, has_ended)
        written, answer = dialogue.read(self._lead + tokens, is_whole=True)
        return Reply(tokens, self.prompts.cut_at_stop(answer), written, has_ended)
