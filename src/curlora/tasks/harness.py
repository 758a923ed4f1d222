"""Score the public benchmarks as lm-evaluation-harness does, with no chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from curlora.data.examples import Example, Split, TaskData
from curlora.data.texts import start_tokens
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.model.tensors import each_row
from curlora.progress import Advance, ignore
from curlora.store.types import CUT_SHORT, Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.prompted import TokenTask

_NEW_TOKENS, _STOPS = 256, ("Question:", "</s>", "<|im_end|>")
_STRICT, _FLEXIBLE = r"#### (-?[0-9.,]+)", r"-?[$0-9.,]{2,}|-?[0-9]+"


class HarnessTask(TokenTask):
    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        return {"format": data.task.format}

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        return []  # a benchmark is never trained on

    def _tokens(self, text: str) -> list[int]:
        raw = self.tokenizer.raw
        return start_tokens(raw) + list(raw.encode(text, add_special_tokens=False).ids)

    def _row(self, context: str, continuation: str) -> Row:
        """Encode the two as one text. What exceeds the model's context is cut from the start."""
        tokens = self._tokens(context + continuation)
        answer = len(tokens) - max(1, len(self._tokens(context.rstrip())))
        tokens = tokens[-(self.tokenizer.max_length or len(tokens)) - 1 :]
        return Row(tokens, answer=max(1, min(answer, len(tokens) - 1)))


class ChoiceTask(HarnessTask):
    """The likeliest option wins or, if the row has an ending, the one that makes that likeliest."""

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        def score(examples: Sequence[Example]) -> list[np.ndarray]:
            rows = [row for example in examples for row in self._options(example)]
            sums = self.log_likelihoods(learner, rows).split([len(e.choices) for e in examples])
            return [own.numpy() for own in sums]

        answers, normalised, likelihoods = [], [], []
        found = self.map_batches(score, split.examples, advance)
        for example, scores in zip(split.examples, found, strict=True):
            options, lengths = example.choices, list(map(len, example.choices))
            answers.append(options[scores.argmax()])
            normalised.append(options[(scores / lengths).argmax()] == example.label)
            likelihoods.append(scores[options.index(example.label)])
        measures = {"log_likelihood": np.array(likelihoods, dtype=float)}
        if not split.examples[0].texts[-1]:
            measures["acc_norm"] = np.array(normalised, dtype=float)
        return replace(score_answers(split.examples, answers), measures=measures)

    def _options(self, example: Example) -> list[Row]:
        context, ending = example.texts[0], "".join(example.texts[1:])
        if ending:
            return [self._row(context + option, f" {ending}") for option in example.choices]
        return [self._row(context, f" {option}") for option in example.choices]


class LastWordTask(HarnessTask):
    """A row is right if each token of its last word is the model's top prediction."""

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        parts = [example.texts[0].rpartition(" ") for example in split.examples]
        rows = [self._row(context, f" {word}") for context, _, word in parts]
        found = self.map_batches(partial(each_row, partial(self._top, learner)), rows, advance)
        right = [
            top == row.tokens[-row.answer :] for (top, _), row in zip(found, rows, strict=True)
        ]
        return replace(
            score_answers(
                split.examples, [self.tokenizer.raw.decode(top).strip() for top, _ in found]
            ),
            gold=[word for _, _, word in parts],
            scores=np.array(right, dtype=float),
            measures={"log_likelihood": np.array([total for _, total in found])},
        )

    def _top(self, learner: Learner, rows: Sequence[Row]) -> list[tuple[list[int], float]]:
        """Return each row's top tokens, and the log-likelihood of its own."""
        found = []
        with learner.model.eval_mode():
            states = self.read(learner, rows).split([row.answer for row in rows])
            for row, hidden in zip(rows, states, strict=True):
                log_probs = learner.language_model.logits(hidden).log_softmax(1)
                total = log_probs[range(row.answer), row.tokens[-row.answer :]].sum().item()
                found.append((log_probs.argmax(1).tolist(), total))
        return found


class GSM8KTask(HarnessTask):
    """The score is the harness's `strict-match`, with its `flexible-extract` beside it."""

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        limit, raw = self.tokenizer.max_length or 10**9, self.tokenizer.raw
        new_tokens, ends = (
            min(_NEW_TOKENS, limit // 2),
            {self.tokenizer.pretrained.eos_token_id} - {None},
        )
        write = partial(
            generate,
            learner.language_model,
            max_new_tokens=new_tokens,
            end_tokens=ends,
            stop_strings=_STOPS,
        )
        prompts = [self._tokens(e.texts[0])[new_tokens - limit :] for e in split.examples]
        written = self.map_batches(partial(each_row, write), prompts, advance)
        texts = [re.split("|".join(map(re.escape, _STOPS)), raw.decode(row))[0] for row in written]
        gold = [_plain(example.texts[-1].rpartition("#### ")[2]) for example in split.examples]

        def matches(pattern: str, which: int) -> np.ndarray:
            found = (_plain((re.findall(pattern, text) or ["[invalid]"])[which]) for text in texts)
            return np.array([a == b for a, b in zip(found, gold, strict=True)], dtype=float)

        cut_short = np.array([len(row) == new_tokens for row in written], dtype=float)
        measures = {"flexible_extract": matches(_FLEXIBLE, -1), CUT_SHORT: cut_short}
        answers = score_answers(split.examples, texts)
        return replace(answers, gold=gold, scores=matches(_STRICT, 0), measures=measures)


def _plain(number: str) -> str:
    return re.sub("[,$]", "", number).removesuffix(".")
