"""The `generation` format: the model writes an answer, which a metric compares with the row's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from transformers import GenerationConfig

from curlora.config.key_defaults import TASK_DEFAULTS, without_defaults
from curlora.data.examples import Example, Split, TaskData
from curlora.data.tool_calls import calls_text, find_calls
from curlora.errors import InputError, suggest
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
from curlora.model.generation import generate
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import map_with_oom_retry, seeded
from curlora.progress import Advance, ignore
from curlora.store.measurements import CUT_SHORT, Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.metrics import load_metric, metric_identity, score_texts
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
    """A task in which the model generates an answer, and a metric scores it against the label."""

    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the settings that scoring depends on: the prompt, the decoding and the metric."""
        task = data.task
        settings = task.model_dump(include={"max_new_tokens", "stop", "decoding"})
        changed_settings = without_defaults(settings, TASK_DEFAULTS)
        return cls.identity(data) | changed_settings | {"metric": metric_identity(task)}

    def validate(self, model: Backbone) -> list[str]:
        """Check the rows, the decoding settings and the metric, and return notices for the user.

        Raises:
            InputError: A row or a setting would fail later.
        """
        notices = super().validate(model)
        known = GenerationConfig().to_dict().keys() - _SET_ELSEWHERE
        unknown = self.data.task.decoding.keys() - known
        if unknown:
            key = next(iter(unknown))
            raise InputError(f"{self.name}: `decoding` cannot set `{key}`. {suggest(key, known)}")
        load_metric(self.data.task)
        self._try_decoding(Learner.of(model).language_model)
        if self.data.task.writes_answers:
            for example in self.data.eval.examples:
                self.prompts.question(example)
        return notices

    def _try_decoding(self, model: LanguageModel) -> None:
        """Generate one token with the `decoding` settings, and raise `InputError` if that fails."""
        decoding: dict[str, Any] = self.data.task.decoding
        try:
            if decoding:
                GenerationConfig(**{"do_sample": False} | decoding).validate(strict=True)
                with seeded(0, model.device):
                    generate(model, [[model.pad_token]], 1, (), **decoding)
        except (ValueError, TypeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"{self.name}: `decoding` cannot be used. {reason}") from None

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Encode each example as one row: the prompt followed by the correct reply."""
        replies = map(self.prompts.with_reply, examples)
        return [Row(reply.tokens, answer=reply.answer) for reply in replies]

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Generate an answer to each example of a split, and score it with the task's metric.

        The correct answers' mean log-likelihood per token is measured too, if the examples have
        answers. If the metric is that log-likelihood, nothing is generated.
        """
        task = self.data.task
        examples = split.examples
        rows = self.encoded(split) if examples[0].answers else []
        replies = [("", False)] * len(examples)
        if task.writes_answers:
            replies = self.map_batches(partial(self._generate, learner), examples, advance)
        likelihoods = self.map_batches(
            lambda batch: self.log_likelihoods(learner, batch).tolist(),
            rows,
            ignore if task.writes_answers else advance,
        )
        texts, cut_short = map(list, zip(*replies, strict=True))
        predictions = score_answers(examples, texts)
        if task.writes_answers:
            predictions.measures[CUT_SHORT] = np.array(cut_short, dtype=float)
        if not rows:
            return predictions
        mean = np.array(likelihoods) / [row.answer for row in rows]
        predictions.measures["log_likelihood"] = mean
        return score_texts(task, examples, predictions)

    def _generate(self, learner: Learner, examples: Sequence[Example]) -> list[tuple[str, bool]]:
        """Generate an answer per example, and return each with whether it hit the token limit."""
        task = self.data.task
        model = learner.language_model
        dialogue = self.prompts.dialogue
        # A stop string ends the answer, and not the header or the thinking before it.
        is_direct = not (dialogue.lead.strip(" ") or dialogue.may_think)
        stops: list[str] = []
        if is_direct:
            stops += task.stops
            if dialogue.closing.strip():
                stops.append(dialogue.closing.strip())
        decoding: Any = task.decoding | ({"stop_strings": stops} if stops else {})
        ends: Any = dialogue.end_tokens

        def generate_batch(batch_examples: Sequence[Example]) -> list[list[int]]:
            prompts = list(map(self.prompts.question, batch_examples))
            with seeded(stream_seed(0, "decoding", batch_examples[0].id), model.device):
                return generate(model, prompts, self.prompts.new_tokens, ends, **decoding)

        # Alone, a row's sample does not depend on the other rows. A GPU would be too slow for that.
        is_one_by_one = task.decoding.get("do_sample") and model.device.type == "cpu"
        batches = [[example] for example in examples] if is_one_by_one else [examples]
        generated = [row for batch in batches for row in map_with_oom_retry(generate_batch, batch)]
        return list(map(self._read_reply, generated, examples))

    def _read_reply(self, tokens: list[int], example: Example) -> tuple[str, bool]:
        """Decode generated tokens, and return the answer and whether it hit the token limit.

        Thinking and any text from a stop string onwards are removed. Where tool calls are expected,
        they are returned in the same form as the correct calls.
        """
        task = self.data.task
        dialogue = self.prompts.dialogue
        has_ended = len(tokens) < self.prompts.new_tokens
        written, answer = dialogue.read(tokens, has_ended)
        has_ended |= any(stop in answer for stop in task.stops)
        has_ended |= bool(dialogue.closing) and dialogue.closing.strip() in written
        # Calls are shown as the right ones are, whatever the model's syntax for them.
        may_call = example.makes_calls or (example.tools and not example.answers)
        if may_call or task.metric == "tool_call":
            calls = find_calls(written)
            if calls:
                return calls_text(calls), not has_ended
        return self.prompts.cut_at_stop(answer), not has_ended
