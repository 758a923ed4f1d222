"""Encode the rows of a task that answers in words. `check` and `run` share this code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from curlora.chat.dialogue import PlainText, Request, TemplatedChat
from curlora.chat.long_chats import is_surely_too_long, last_exchange, without_oldest_turns
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import TrainingConfig
from curlora.data.answers import NOT_JSON, final_number, json_value
from curlora.data.examples import Example, TaskData
from curlora.data.tokenization import (
    Built,
    common_prefix_length,
    prompt_text,
    stripped_texts,
    truncate_to_fit,
)
from curlora.errors import InputError

_SAMPLED_ROWS = 300
_NEEDED_IN_ANSWER: dict[object, tuple[str, Callable[[str], bool]]] = {
    "final_number": ("has no number", lambda answer: final_number(answer) is not None),
    "json": ("is not JSON", lambda answer: json_value(answer) is not NOT_JSON),
}


class Answered(NamedTuple):
    """A prompt and an answer, encoded as one sequence.

    Args:
        tokens: The prompt's token ids, followed by the answer's.
        answer: How many of the last tokens belong to the answer.
        is_cut: Whether the prompt or the answer was truncated.
    """

    tokens: list[int]
    answer: int
    is_cut: bool


@dataclass(frozen=True)
class Prompts:
    """Encodes one task's examples as prompts and answers for one model.

    Args:
        data: The task's settings and examples.
        training: The task's training settings under one method.
        tokenizer: The model's tokenizer.
    """

    data: TaskData
    training: TrainingConfig
    tokenizer: ModelTokenizer

    @cached_property
    def dialogue(self) -> PlainText:
        """The formatter for prompts: `TemplatedChat` if the task sets `chat`, else `PlainText`."""
        if self.data.task.chat:
            tokenizer = self.tokenizer.with_thinking() if self.data.thinks else self.tokenizer
            return TemplatedChat(tokenizer, self.data.name)
        return PlainText(self.tokenizer)

    @cached_property
    def new_tokens(self) -> int:
        """The most tokens to generate: `max_new_tokens`, plus the template's answer prefix."""
        lead = self.dialogue.lead
        lead_length = len(self.dialogue.tokens(lead)) if lead.strip() else 0
        return self.data.task.max_new_tokens + lead_length

    def encode(self, example: Example) -> list[Answered]:
        """Encode the prompt with the correct reply, or once with each of the example's options."""
        if self.data.task.spec.generates:
            return [self.with_reply(example)]
        return self.with_options(example)

    def is_cut(self, example: Example) -> bool:
        """Return whether `encode` leaves out any part of an example."""
        if is_surely_too_long(example, self.tokenizer, self.training.max_length):
            return True
        return self.encode(example)[0].is_cut

    def with_options(self, example: Example) -> list[Answered]:
        """Return one sequence per option: the prompt, truncated to fit, and the option's words."""
        dialogue = self.dialogue
        words = self.words(example)
        # The lead is the same for every option, so it belongs to the context.
        lead = dialogue.lead.rstrip(" ") if dialogue.lead.strip() else ""

        def encode_with_answers(prompt: str) -> list[list[int]]:
            return [dialogue.tokens(dialogue.with_answer(prompt, word)) for word in words]

        return self._fit(example, encode_with_answers, self.training.max_length, lead)

    def with_reply(self, example: Example) -> Answered:
        """Encode an example's prompt and correct reply as one sequence of at most `max_length`.

        The prompt is truncated to fit. With `cut_answers`, the end of the reply may be cut too.
        """
        answer = example.label.strip() if self.training.strip_text else example.label
        limit = self.training.max_length
        room = limit

        def encode_with_answers(prompt: str) -> list[list[int]]:
            return [self.dialogue.with_reply(prompt, answer, example)]

        if self.data.task.cut_answers:
            # The prompt keeps at least half of the room, or what it cannot do without.
            least = self._least(example)
            prompt = self._prompt(least.texts, least)
            bare_prompt = self._prompt(["."] * len(least.texts), least)
            reply_length = len(encode_with_answers(prompt)[0]) - len(self.dialogue.tokens(prompt))
            shortest_prompt = len(self.dialogue.tokens(bare_prompt)) + 2 * len(least.texts)
            prompt_room = min(max(limit // 2, 2 * shortest_prompt), limit - 2)
            room = max(limit, reply_length + prompt_room)
        [(tokens, length, is_cut)] = self._fit(example, encode_with_answers, room)
        excess = max(0, len(tokens) - limit)
        return Answered(tokens[:limit], length - excess, is_cut or excess > 0)

    def question(self, example: Example) -> list[int]:
        """Return the token ids of an example's prompt, truncated to leave room for the answer."""
        (tokens, _), _ = self._question(example)
        return tokens

    def request(self, example: Example) -> Request:
        """Return the prompt of `question` as a request to a server."""
        (_, row), _ = self._question(example)
        return self.dialogue.request(self._turns(row.texts, row), row)

    def fits_uncut(self, example: Example) -> bool:
        """Return whether the whole prompt fits, with room for the model to answer."""
        self.dialogue.tokens(self._prompt(list(example.texts), example))  # the template may refuse
        try:
            _, is_cut = self._question(example)
        except InputError:
            return False
        return not is_cut

    def _question(self, example: Example) -> tuple[tuple[list[int], Example], bool]:
        """Cut a prompt to leave room to answer. Return its tokens and row, and if it was cut."""

        def build(row: Example) -> tuple[tuple[list[int], Example], int]:
            tokens = self.dialogue.tokens(self._prompt(row.texts, row))
            return (tokens, row), len(tokens)

        limit = self.training.max_length
        if self.tokenizer.max_length:
            limit = min(limit, self.tokenizer.max_length - self.new_tokens)
        return self._shortened(example, build, limit)

    def _shortened(
        self, example: Example, build: Callable[[Example], tuple[Built, int]], limit: int
    ) -> tuple[Built, bool]:
        """Drop a chat's oldest turns, and then truncate its texts, until it fits in `limit` tokens.

        Args:
            example: The row to encode.
            build: Encodes a row, and returns the result with its length in tokens.
            limit: The greatest length allowed.
        Returns:
            What `build` made of the shortened row, and whether anything was left out.
        """
        build = cache(build)
        whole = row = replace(example, texts=tuple(stripped_texts(example, self.training)))
        if self.data.drops_turns:
            row = without_oldest_turns(whole, self.tokenizer, limit, lambda chat: build(chat)[1])
        built, is_cut = truncate_to_fit(self.tokenizer.raw, self.data.task, row, build, limit)
        return built, is_cut or row != whole

    def words(self, example: Example) -> list[str]:
        """Return the text that the model is scored on for each of an example's options.

        This is the option itself, unless the task's `words` setting maps it to other text.
        """
        words = self.data.task.words or {}
        return [words.get(option, option) for option in example.choices or self.data.classes]

    def cut_at_stop(self, text: str) -> str:
        """Return the text before the first of the task's stop strings, without outer whitespace."""
        for stop in self.data.task.stops:
            text = text.partition(stop)[0]
        return text.strip()

    def validate(self) -> list[str]:
        """Raise `InputError` for what would stop a run, and return notices for the user.

        Every answer is checked, but only the rows that are likeliest to fail are encoded.
        """
        data = self.data
        task = data.task
        scored = [*data.eval.examples, *(data.dev.examples if data.dev else ())]
        rows = [*data.train.examples, *scored]
        for example in [*_one_of_each_shape(rows), *map(self._least, likeliest_to_overflow(rows))]:
            self.encode(example)
        if task.writes_answers:
            limit = self.tokenizer.max_length
            if limit and self.new_tokens >= limit:
                raise InputError(
                    f"{data.name}: the model reads at most {limit} tokens, prompt included. Lower "
                    "`max_new_tokens`."
                )
            for example in likeliest_to_overflow(scored):
                self.question(self._least(example))
            for example in data.eval.examples:
                self._require_possible_answer(example)
        return [f"{data.name}: {notice}" for notice in self.dialogue.notices]

    def _require_possible_answer(self, example: Example) -> None:
        """Raise `InputError` if no reply could match an example's correct answers.

        That is so if every answer contains a stop string, or if none has the number or the JSON
        that the metric needs.
        """
        task = self.data.task
        answers = [answer.strip() for answer in example.right_answers]
        if all(self.cut_at_stop(answer) != answer for answer in answers):
            raise InputError(
                f"{example.where}: the answer holds one of the stop strings {task.stops}, so the "
                "model could never give it. Set `stop` to something that no answer holds, or `[]`."
            )
        if isinstance(task.metric, str) and task.metric in _NEEDED_IN_ANSWER:
            problem, is_scorable = _NEEDED_IN_ANSWER[task.metric]
            if not any(map(is_scorable, answers)):
                raise InputError(
                    f"{example.where}: the answer {problem}, so `metric: {task.metric}` cannot "
                    "score it. Correct it, or choose another metric."
                )

    def _least(self, example: Example) -> Example:
        """Return an example without the turns that would be dropped to make it fit."""
        return last_exchange(example) if self.data.drops_turns else example

    def _prompt(self, texts: Sequence[str], example: Example) -> str:
        """Return the prompt's text, built from an example's `texts`, which may be truncated."""
        return self.dialogue.prompt(self._turns(texts, example), example)

    def _turns(self, texts: Sequence[str], example: Example) -> Sequence[str]:
        """Return a chat's `texts` as they are, or else the one turn that the task makes of them."""
        return texts if example.roles else [prompt_text(self.data.task, [*texts], self.training)]

    def _fit(
        self,
        example: Example,
        encode_with_answers: Callable[[str], list[list[int]]],
        limit: int,
        lead: str = "",
    ) -> list[Answered]:
        """Truncate the prompt until it fits with every answer, and return the encoded sequences.

        Args:
            example: The example to encode.
            encode_with_answers: Takes a prompt, and returns its token ids with each answer.
            limit: The most tokens in a sequence.
            lead: Text after the prompt that does not count as part of an answer.
        """

        def build(row: Example) -> tuple[tuple[list[list[int]], int], int]:
            """Return the sequences with the index where answers start, and the longest length."""
            prompt = self._prompt(row.texts, row)
            # Tokenize with the prompt: an answer's tokens depend on it, and may merge with its end.
            rows = encode_with_answers(prompt)
            start = common_prefix_length(self.dialogue.tokens(prompt + lead), *rows)
            if start == 0 or any(len(tokens) == start for tokens in rows):
                raise InputError(f"{example.where}: the prompt or an answer has no tokens.")
            return (rows, start), max(map(len, rows))

        (rows, start), is_cut = self._shortened(example, build, limit)
        return [Answered(row, len(row) - start, is_cut) for row in rows]


def likeliest_to_overflow(examples: Sequence[Example]) -> list[Example]:
    """Return the examples that are likeliest to fail to encode.

    These are the 300 examples with the most text that cannot be truncated, plus one chat of each
    shape.
    """

    def fixed_size(index: int) -> int:
        """Estimate the size in bytes of the parts of an example that cannot be truncated."""
        row = examples[index]
        return len("".join([row.label, row.details, *row.choices]).encode()) + 40 * len(row.roles)

    picked = nlargest(_SAMPLED_ROWS, range(len(examples)), key=fixed_size)
    return [*(examples[index] for index in sorted(picked)), *_one_of_each_shape(examples)]


def _one_of_each_shape(examples: Sequence[Example]) -> list[Example]:
    """Return one example for each pattern of roles, and each number of tools and tool calls.

    A pattern is the first role and which roles follow which, since that is what templates refuse.
    """
    shapes = {
        (row.roles[:1], frozenset(pairwise(row.roles)), row.details.count('"function"')): row
        for row in examples
    }
    return list(shapes.values())
