"""A `Target` that runs in this process, with packed batches and our own generation loop."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from curlora.chat.dialogue import PlainText, Request
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.open_prompts import (
    LONG_CONTEXT,
    LONGEST_PROMPT,
    open_prompt_data,
    open_prompt_settings,
)
from curlora.config import TrainingConfig
from curlora.data.examples import TaskData
from curlora.data.tool_calls import find_calls
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.model.tensors import seeded
from curlora.progress import Advance
from curlora.store.measurements import Predictions
from curlora.targets.serving import Serving
from curlora.targets.target import Prompt, Reply, ReplyRequest, TokenLogprobs
from curlora.targets.weights import WeightReport, inspect_weights
from curlora.tasks.base import Task
from curlora.tasks.open_prompts import OpenPromptTask


@dataclass(frozen=True)
class LocalTarget:
    """A torch model that can be asked. It also gives its hidden states, and so exact drift.

    Args:
        name: What reports and progress lines call the model.
        fingerprint: A hash of all that decides its replies, or None if they must not be cached.
        tokenizer: The base model's, unless the fine-tune's own differs from that.
        is_chat: Whether a plain text is put in the chat template. Messages always are.
        learner: Returns a context inside which the model may be used. The model need not be
            loaded before the first call.
        serving: How the model's own files say to run it, where they differ from the base's.
    """

    name: str
    fingerprint: str | None
    tokenizer: ModelTokenizer
    is_chat: bool
    learner: Callable[[], AbstractContextManager[Learner]]
    serving: Serving = field(default_factory=Serving)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int,
        stop: Sequence[str] = (),
        thinking: bool = False,
    ) -> list[Reply]:
        """Return the model's greedy reply to each prompt. `Target` explains the arguments."""
        task = self.task_for(ReplyRequest(prompts, max_tokens, stop, thinking))
        return self.read(task, self._write(task), thinking)

    def task_for(self, request: ReplyRequest) -> OpenPromptTask:
        """Return the task that encodes a request's prompts, with the model's own stop strings."""
        stop = [*request.stop, *self.serving.settings.stop]
        return self._generation_task(request.prompts, request.max_tokens, stop, request.thinking)

    def end_tokens(self, task: OpenPromptTask) -> set[int]:
        """Return the tokens at which the model stops in a task, as its own files say."""
        ends: Any = task.prompts.dialogue.end_tokens - self.serving.lost_ends
        return {*ends, *self.serving.added_ends}

    def sample(self, prompts: Sequence[Prompt], max_tokens: int) -> list[Reply]:
        """Return a seeded sample of a reply to each prompt, by its own settings or unfiltered."""
        task = self._generation_task(prompts, max_tokens)
        settings = {"top_k": 0} | self.serving.settings.sampling
        return self.read(task, self._write(task, do_sample=True, **settings), thinking=False)

    def inspect_weights(self) -> WeightReport:
        """Return a report on the model's weights, which loads the model."""
        has_template = bool(self.tokenizer.pretrained.chat_template)
        end_token = self.end_token(as_chat=True) if has_template else None
        with self.learner() as learner:
            return inspect_weights(learner.language_model, end_token)

    def end_token(self, as_chat: bool) -> int | None:
        """Return the token that ends a turn of a chat, or else a plain text."""
        prompt = Prompt(messages=[{"role": "user", "content": "."}]) if as_chat else Prompt(".")
        return self._generation_task([prompt], 1).prompts.dialogue.end_token

    def logprobs(
        self, prompts: Sequence[Prompt], continuations: Sequence[str], *, top_k: int = 0
    ) -> list[TokenLogprobs]:
        """Return each continuation's token log-probabilities. `Target` explains the arguments."""
        raw = self.tokenizer.raw
        found = []
        answers = [raw.encode(text, add_special_tokens=False).ids for text in continuations]
        task = self._generation_task(prompts, max(map(len, answers)), longest=LONG_CONTEXT)
        questions = [row.tokens for row in task.encoded(task.data.eval)]
        with self.learner() as learner, learner.model.eval_mode():
            for question, answer in zip(questions, answers, strict=True):
                if not answer:
                    found.append(TokenLogprobs([], [], []))
                    continue
                logits = learner.model.token_logits([question + answer[:-1]], [len(answer)])
                found.append(self._token_logprobs(logits.log_softmax(1).cpu(), answer, top_k))
        return found

    def encode(self, prompts: Sequence[Prompt], max_tokens: int) -> list[list[int]]:
        """Return each prompt's token ids, leaving room for a reply of `max_tokens` tokens."""
        task = self._generation_task(prompts, max_tokens)
        return [row.tokens for row in task.encoded(task.data.eval)]

    def requests(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        thinking: bool = False,
        longest: int = LONGEST_PROMPT,
    ) -> list[Request]:
        """Return what a server must be sent, in order to read each prompt as this model does.

        Args:
            prompts: What to ask.
            max_tokens: The room to leave for a reply.
            thinking: Let a model that can think do so.
            longest: The most tokens of a prompt.
        """
        task = self._generation_task(prompts, max_tokens, (), thinking, longest)
        return list(map(task.prompts.request, task.data.eval.examples))

    def dialogue(self, thinking: bool = False) -> PlainText:
        """Return what formats the model's prompts, and knows how its replies start and end."""
        return self._generation_task([Prompt(".")], 1, (), thinking).prompts.dialogue

    def validate(self, data: TaskData, settings: TrainingConfig) -> list[str]:
        """Raise `InputError` if the model cannot be given a task's rows. Return any notices."""
        with self.learner() as learner:
            return self._scored_task(data, settings).validate(learner.model)

    def score(self, data: TaskData, settings: TrainingConfig, advance: Advance) -> Predictions:
        """Answer and score the evaluation rows of a task, as an experiment would."""
        with self.learner() as learner:
            return self._scored_task(data, settings).predict(learner, data.eval, advance)

    def _write(self, task: OpenPromptTask, **sampling: Any) -> list[list[int]]:
        """Generate each reply's tokens, with the model's own end tokens and settings."""
        decoding = self.serving.settings.decoding | sampling
        ends = self.end_tokens(task)
        with self.learner() as learner, ExitStack() as stack:
            if sampling:
                stack.enter_context(seeded(0, learner.model.device))
            try:
                return task.write(learner, task.data.eval, end_tokens=ends, **decoding)
            except (ValueError, TypeError) as error:
                if not decoding:
                    raise
                raise InputError(
                    f"Transformers refuses its generation_config.json, so correct that: {error}"
                ) from None

    def _scored_task(self, data: TaskData, settings: TrainingConfig) -> Task:
        """Return the `Task` that encodes and scores rows in the format of `data`."""
        task: Task = data.task.spec.load()(data, settings, self.tokenizer)
        return task

    def _generation_task(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        stop: Sequence[str] = (),
        thinking: bool = False,
        longest: int = LONGEST_PROMPT,
    ) -> OpenPromptTask:
        """Wrap prompts as a task that encodes them, and generates replies with these limits."""
        rows = [prompt.as_example(n, f"prompt {n + 1}") for n, prompt in enumerate(prompts)]
        is_chat = self.is_chat or any(prompt.messages for prompt in prompts)
        data = open_prompt_data("prompts", rows, max_tokens, is_chat, stop)
        tokenizer = self.tokenizer.with_thinking() if thinking else self.tokenizer
        return OpenPromptTask(data, open_prompt_settings(tokenizer, is_chat, longest), tokenizer)

    def read(self, task: OpenPromptTask, written: list[list[int]], thinking: bool) -> list[Reply]:
        """Decode the tokens that were generated for each of a task's prompts."""
        rows = zip(task.data.eval.examples, written, strict=True)
        return [self._decode_reply(task, task.lead(row), tokens, thinking) for row, tokens in rows]

    def _decode_reply(
        self, task: OpenPromptTask, lead: list[int], tokens: list[int], thinking: bool
    ) -> Reply:
        """Decode the tokens after `lead` into a `Reply`, with its text, reasoning and calls."""
        dialogue = task.prompts.dialogue
        has_ended = len(tokens) < task.data.task.max_new_tokens
        written, answer = dialogue.read(lead + tokens, is_whole=has_ended or not thinking)
        everything = self.tokenizer.raw.decode(tokens, skip_special_tokens=False)
        return Reply(
            text=task.prompts.cut_at_stop(answer),
            reasoning=dialogue.thought(everything) if thinking else "",
            tool_calls=find_calls(written),
            tokens=tokens,
            finish_reason="stop" if has_ended else "length",
        )

    def _token_logprobs(
        self, log_probs: torch.Tensor, answer: list[int], top_k: int
    ) -> TokenLogprobs:
        """Return the log-probabilities of the answer's tokens, and of each position's top k."""

        def spelling(token: int) -> str:
            # A model's output layer may have spare rows, which the tokenizer has no name for.
            return self.tokenizer.raw.id_to_token(token) or f"<{token}>"

        values, tokens = log_probs.topk(min(top_k, log_probs.shape[1]))
        top = [
            dict(zip(map(spelling, top_tokens), top_values, strict=True))
            for top_tokens, top_values in zip(tokens.tolist(), values.tolist(), strict=True)
        ]
        answer_values = log_probs[range(len(answer)), answer].tolist()
        return TokenLogprobs(list(map(spelling, answer)), answer_values, top)
