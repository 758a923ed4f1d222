"""The `generation` format: the model writes an answer, which a metric compares with the row's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import GenerationConfig

from curlora.data.examples import Example, Split, TaskData
from curlora.data.tokenization import truncate_to_fit
from curlora.errors import InputError, suggest
from curlora.hashing import stream_seed
from curlora.model.language_model import LanguageModel, generate
from curlora.model.learner import Learner
from curlora.model.tensors import retry_on_oom, seeded
from curlora.progress import Advance, ignore
from curlora.store.types import Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.metrics import (
    load_metric,
    metric_identity,
    metric_name,
    text_metrics,
)
from curlora.tasks.prompted import PromptedTask

_SET_ELSEWHERE = {
    "max_new_tokens",
    "max_length",
    "stop_strings",
    "eos_token_id",
    "pad_token_id",
    "num_return_sequences",
}


class GenerationTask(PromptedTask):
    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        task = data.task
        how = task.model_dump(include={"max_new_tokens", "stop", "decoding"}, exclude_defaults=True)
        return cls.identity(data) | how | {"metric": metric_identity(task)}

    def validate(self, model: LanguageModel) -> None:
        super().validate(model)
        known = GenerationConfig().to_dict().keys() - _SET_ELSEWHERE
        for key in self.data.task.decoding.keys() - known:
            raise InputError(f"{self.name}: `decoding` cannot set `{key}`. {suggest(key, known)}")
        load_metric(self.data.task)
        self._try_decoding(model)
        if self._generates and self.data.task.max_new_tokens >= (
            self.tokenizer.max_length or math.inf
        ):
            raise InputError(
                f"{self.name}: the model reads at most {self.tokenizer.max_length} tokens, prompt "
                "included. Lower `max_new_tokens`."
            )
        for example in self.data.eval.examples if self._generates else ():
            self._prompt_tokens(example)
            answers = [answer.strip() for answer in example.answers]
            if all(self._cut_at_stop(answer) != answer for answer in answers):
                raise InputError(
                    f"{example.where}: the answer holds one of the stop strings {self._stops}, so "
                    "the model could never give it. Set `stop` to something that no answer holds."
                )

    def _try_decoding(self, model: LanguageModel) -> None:
        decoding: dict[str, Any] = self.data.task.decoding
        try:
            if decoding:
                GenerationConfig(**{"do_sample": False} | decoding).validate(strict=True)
                with seeded(0, model.device):
                    generate(model, [[model.pad_token]], 1, (), **decoding)
        except (ValueError, TypeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"{self.name}: `decoding` cannot be used. {reason}") from None

    @property
    def _generates(self) -> bool:
        return self.data.task.metric != "log_likelihood"

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        end = [] if self.dialogue.end_token is None else [self.dialogue.end_token]
        answers = (e.label.strip() if self.training.strip_text else e.label for e in examples)
        return [self.encode_answers(e, [a], end)[0] for e, a in zip(examples, answers, strict=True)]

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        examples, texts, likelihoods = split.examples, [], []
        rows = self.encoded(split) if examples[0].answers else []
        for batch in self.eval_batches(len(split)):
            some = examples[batch]
            texts += self._generate(learner, some) if self._generates else [""] * len(some)
            likelihoods += self.log_likelihoods(learner, rows[batch]).tolist() if rows else []
            advance(len(some))
        predictions = score_answers(examples, texts)
        if not rows:
            return predictions
        measures = {"log_likelihood": np.array(likelihoods) / [row.answer for row in rows]}
        for name, score in text_metrics(self.data.task).items() if self._generates else ():
            measures[name] = np.array(list(map(score, texts, examples)))
        scores = measures.pop(metric_name(self.data.task))
        return replace(predictions, scores=scores, measures=measures)

    def _generate(self, learner: Learner, examples: Sequence[Example]) -> list[str]:
        task, model = self.data.task, learner.model
        tokens: Any = (self.dialogue.end_token, self.tokenizer.pretrained.eos_token_id)
        ends = {token for token in tokens if token is not None}
        stops = {"stop_strings": self._stops} if self._stops else {}

        def write(some: Sequence[Example]) -> list[list[int]]:
            prompts = [self._prompt_tokens(example) for example in some]
            with seeded(stream_seed(0, "decoding", some[0].id), model.device):
                return generate(model, prompts, task.max_new_tokens, ends, **task.decoding | stops)

        # Sampling and penalties would feel the padding and the other rows.
        batches = [[example] for example in examples] if task.decoding else [examples]
        written = [row for batch in batches for part in retry_on_oom(write, batch) for row in part]
        return [self._cut_at_stop(text) for text in self.tokenizer.raw.decode_batch(written)]

    def _prompt_tokens(self, example: Example) -> list[int]:
        def build(texts: list[str]) -> tuple[list[int], int]:
            tokens = self.dialogue.tokens(self.prompt(texts, example))
            return tokens, len(tokens)

        task, limit = self.data.task, self.training.max_length
        if self.tokenizer.max_length:
            limit = min(limit, self.tokenizer.max_length - task.max_new_tokens)
        return truncate_to_fit(self.tokenizer.raw, task, example, self.training, build, limit)[0]

    @property
    def _stops(self) -> list[str]:
        # A model that is not made for chat does not end its answer; it goes on to the next line.
        stops = self.data.task.stop
        return stops if stops is not None else [] if self.data.task.chat else ["\n"]

    def _cut_at_stop(self, text: str) -> str:
        for stop in self._stops:
            text = text.partition(stop)[0]
        return text.strip()
