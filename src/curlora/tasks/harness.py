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
from curlora.model.tensors import map_with_oom_retry
from curlora.progress import Advance, ignore
from curlora.store.measurements import CUT_SHORT, Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.prompted import TokenTask

# The harness's settings for GSM8K.
_NEW_TOKENS = 256
_STOPS = ("Question:", "</s>", "<|im_end|>")
_STRICT = r"#### (-?[0-9.,]+)"
_FLEXIBLE = r"-?[$0-9.,]{2,}|-?[0-9]+"


class HarnessTask(TokenTask):
    """Base class for a public benchmark, which is scored as in lm-evaluation-harness."""

    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the format's name, which is the only setting that a benchmark depends on."""
        return {"format": data.task.format}

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Return no training rows, because a benchmark is never trained on."""
        return []

    def _tokens(self, text: str) -> list[int]:
        """Return the token ids of plain text, after the tokenizer's start tokens if it has any."""
        raw = self.tokenizer.raw
        return start_tokens(raw) + list(raw.encode(text, add_special_tokens=False).ids)

    def _row(self, context: str, continuation: str) -> Row:
        """Encode a context and a continuation as one row, whose answer is the continuation.

        Tokens that exceed the model's context length are cut from the start.
        """
        tokens = self._tokens(context + continuation)
        answer = len(tokens) - max(1, len(self._tokens(context.rstrip())))
        tokens = tokens[-(self.tokenizer.max_length or len(tokens)) - 1 :]
        return Row(tokens, answer=max(1, min(answer, len(tokens) - 1)))


class ChoiceTask(HarnessTask):
    """A multiple-choice benchmark, in which the option with the highest log-likelihood wins.

    If the example has an ending after the option, the option that makes the ending likeliest wins.
    """

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Pick each example's likeliest option, and score it 1 if it is the label.

        Also measures the correct option's log-likelihood and, if the examples have no ending,
        `acc_norm`: the accuracy when log-likelihoods are divided by the option's length.
        """

        def option_log_likelihoods(examples: Sequence[Example]) -> list[np.ndarray]:
            rows = [row for example in examples for row in self._options(example)]
            sums = self.log_likelihoods(learner, rows).split([len(e.choices) for e in examples])
            return [option_sums.numpy() for option_sums in sums]

        answers, normalised, likelihoods = [], [], []
        option_scores = self.map_batches(option_log_likelihoods, split.examples, advance)
        for example, scores in zip(split.examples, option_scores, strict=True):
            options = example.choices
            lengths = list(map(len, options))
            answers.append(options[scores.argmax()])
            normalised.append(options[(scores / lengths).argmax()] == example.label)
            likelihoods.append(scores[options.index(example.label)])
        measures = {"log_likelihood": np.array(likelihoods, dtype=float)}
        if not split.examples[0].texts[-1]:
            measures["acc_norm"] = np.array(normalised, dtype=float)
        return replace(score_answers(split.examples, answers), measures=measures)

    def _options(self, example: Example) -> list[Row]:
        """Return one row per option, which scores the option, or the ending that follows it."""
        context = example.texts[0]
        ending = "".join(example.texts[1:])
        if ending:
            return [self._row(context + option, f" {ending}") for option in example.choices]
        return [self._row(context, f" {option}") for option in example.choices]


class LastWordTask(HarnessTask):
    """A benchmark of predicting a text's last word, as in LAMBADA."""

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Score each text 1 if every token of its last word is the model's top prediction.

        Also measures the last word's log-likelihood.
        """
        parts = [example.texts[0].rpartition(" ") for example in split.examples]
        rows = [self._row(context, f" {word}") for context, _, word in parts]
        results = self.map_batches(
            partial(map_with_oom_retry, partial(self._top_predictions, learner)), rows, advance
        )
        right = [
            top == row.tokens[-row.answer :] for (top, _), row in zip(results, rows, strict=True)
        ]
        words = [self.tokenizer.raw.decode(top).strip() for top, _ in results]
        return replace(
            score_answers(split.examples, words),
            gold=[word for _, _, word in parts],
            scores=np.array(right, dtype=float),
            measures={"log_likelihood": np.array([total for _, total in results])},
        )

    def _top_predictions(
        self, learner: Learner, rows: Sequence[Row]
    ) -> list[tuple[list[int], float]]:
        """Return each row's argmax tokens at the answer positions, and its log-likelihood.

        The log-likelihood is that of the row's correct answer.
        """
        results = []
        with learner.model.eval_mode():
            states = self.read(learner, rows).split([row.answer for row in rows])
            for row, hidden in zip(rows, states, strict=True):
                log_probs = learner.language_model.logits(hidden).log_softmax(1)
                total = log_probs[range(row.answer), row.tokens[-row.answer :]].sum().item()
                results.append((log_probs.argmax(1).tolist(), total))
        return results


class GSM8KTask(HarnessTask):
    """The GSM8K benchmark, in which the model generates a solution that ends in a number."""

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Generate a solution to each problem, and compare its final number with the correct one.

        The score is the harness's `strict-match`. Its `flexible-extract` is measured too.
        """
        limit = self.tokenizer.max_length or 10**9
        raw = self.tokenizer.raw
        new_tokens = min(_NEW_TOKENS, limit // 2)
        ends = {self.tokenizer.pretrained.eos_token_id, *self.tokenizer.end_tokens} - {None}
        write = partial(
            generate,
            learner.language_model,
            max_new_tokens=new_tokens,
            end_tokens=ends,
            stop_strings=_STOPS,
        )
        prompts = [self._tokens(e.texts[0])[new_tokens - limit :] for e in split.examples]
        written = self.map_batches(partial(map_with_oom_retry, write), prompts, advance)
        texts = [re.split("|".join(map(re.escape, _STOPS)), raw.decode(row))[0] for row in written]
        gold = [
            _normalise_number(example.texts[-1].rpartition("#### ")[2])
            for example in split.examples
        ]

        def matches(pattern: str, which: int) -> np.ndarray:
            """Score each text 1 if the pattern's match at index `which` is the correct number."""
            is_correct = []
            for text, correct in zip(texts, gold, strict=True):
                numbers = re.findall(pattern, text) or ["[invalid]"]
                is_correct.append(_normalise_number(numbers[which]) == correct)
            return np.array(is_correct, dtype=float)

        cut_short = np.array([len(row) == new_tokens for row in written], dtype=float)
        measures = {"flexible_extract": matches(_FLEXIBLE, -1), CUT_SHORT: cut_short}
        answers = score_answers(split.examples, texts)
        return replace(answers, gold=gold, scores=matches(_STRICT, 0), measures=measures)


def _normalise_number(number: str) -> str:
    """Remove commas, dollar signs and a final full stop from a number's text."""
    return re.sub("[,$]", "", number).removesuffix(".")
