"""A task of prompts that have no right answers: the model only replies to them."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from curlora.chat.open_prompts import NO_LEAD
from curlora.data.examples import Example, Split
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.model.tensors import map_with_oom_retry
from curlora.progress import Advance, ignore
from curlora.store.measurements import Predictions
from curlora.tasks.base import Row, score_answers
from curlora.tasks.prompted import PromptedTask


class OpenPromptTask(PromptedTask):
    """A task of prompts with no correct answers, to which the model only generates replies.

    The model answers without thinking first, unless the template has `enable_thinking` set.
    """

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Encode each example as one row that holds only the prompt."""
        return [Row(self.question(example)) for example in examples]

    def question(self, example: Example) -> list[int]:
        """Return the prompt's tokens followed by `lead`, so that the model skips any thinking."""
        return super().question(example) + self.lead(example)

    def lead(self, example: Example) -> list[int]:
        """Return the tokens that the template puts before an answer, or none if it may think."""
        arguments = self.tokenizer.template_arguments
        if arguments.get("enable_thinking") or arguments.get(NO_LEAD):
            return []
        return self.prompts.dialogue.forced_lead(bool(example.tools))

    def write(
        self,
        learner: Learner,
        split: Split,
        advance: Advance = ignore,
        end_tokens: Collection[int] | None = None,
        **decoding: Any,
    ) -> list[list[int]]:
        """Return the tokens of the model's reply to each prompt, without an end token.

        Args:
            learner: The model.
            split: The prompts.
            advance: Reports progress.
            end_tokens: The tokens that end a reply. By default those of the template and the model.
            **decoding: Arguments for `generate`. By default the replies are greedy.
        """
        ends: Any = self.prompts.dialogue.end_tokens if end_tokens is None else end_tokens
        write_batch = partial(
            generate,
            learner.language_model,
            max_new_tokens=self.data.task.max_new_tokens,
            end_tokens=ends,
            stop_strings=self.data.task.stops,
            **decoding,
        )
        prompts = [row.tokens for row in self.encoded(split)]
        return self.map_batches(partial(map_with_oom_retry, write_batch), prompts, advance)

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Generate a greedy reply to each prompt, and return the decoded texts as `Predictions`."""
        texts = map(self.tokenizer.raw.decode, self.write(learner, split, advance))
        return score_answers(split.examples, list(texts))
