"""Record teacher targets on crossed prompts. `repair`, `protect` and `anchor` train on these."""

from collections.abc import Sequence
from copy import copy
from random import Random

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.open_prompts import fits, open_prompt_data, open_prompt_settings
from curlora.data.examples import Example, batched
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.progress import Advance, ignore
from curlora.tasks.base import Row
from curlora.tasks.open_prompts import OpenPromptTask
from curlora.training.crossed import CrossedPrompts, Turn
from curlora.training.teacher_targets import TeacherTargets, answered_rows, record_rows

_SHORT_ANSWER = 12  # tokens
_LONG_ANSWER = 32
_LONG_SHARE = 0.125
_THINKING_SHARE = 0.25
_OPENING_TOKENS = 3  # at most


class CrossedTargets:
    """Encodes the series of `CrossedPrompts` for one model, and records its teachers on them.

    Args:
        general: General prompts. Those that the model cannot take are left out.
        turns: Exchanges of the task that the model is tuned for, if any are known.
        system: The system prompt that the model will be used under, if any.
        tokenizer: The model's.
        is_chat: Whether to apply the chat template.
        answer_tokens: The length of every answer. By default most are short, and a few long.
    Raises:
        InputError: The model can take none of the general prompts.
    """

    def __init__(
        self,
        general: Sequence[Example],
        turns: Sequence[Turn],
        system: str | None,
        tokenizer: ModelTokenizer,
        is_chat: bool,
        answer_tokens: int | None = None,
    ) -> None:
        room = (tokenizer.max_length or 4 * _LONG_ANSWER) // 4
        self._short = answer_tokens or min(_SHORT_ANSWER, room)
        self._long = answer_tokens or min(_LONG_ANSWER, room)
        data = open_prompt_data("general prompts", [], self._long, is_chat)
        settings = open_prompt_settings(tokenizer, is_chat)
        self.task = OpenPromptTask(data, settings, tokenizer.with_thinking(False))
        """The task that the targets' losses are computed with."""
        self._thinking = OpenPromptTask(data, settings, tokenizer.with_thinking())
        usable = [prompt for prompt in general if fits(self.task.prompts, prompt)]
        if not usable:
            raise InputError(
                f"The model has no room for a general prompt and {self._long} more tokens."
            )
        self.notices: list[str] = []
        if left_out := len(general) - len(usable):
            self.notices.append(
                f"{left_out} general prompts are left out, as the model cannot take them."
            )
        self.prompts = CrossedPrompts(usable, turns, system, is_chat)

    def crossing(self, general: Sequence[Example], turns: Sequence[Turn]) -> "CrossedTargets":
        """Return a copy that makes its requests from other general prompts and other turns.

        Args:
            general: Some of `prompts.general`, which are known to fit the model.
            turns: The exchanges of the task to cross them with.
        """
        other = copy(self)
        other.prompts = CrossedPrompts(general, turns, self.prompts.system, self.prompts.is_chat)
        return other

    def record_base(
        self, base: Learner, numbers: range, advance: Advance = ignore
    ) -> list[TeacherTargets]:
        """Have the base model sample an answer to each request, and return its predictions.

        Args:
            base: The base model. It samples with torch's global random state.
            numbers: Which requests of the series.
            advance: Called with the number of requests that each batch finished.
        """
        # A batch takes as many passes as its longest answer, so the long ones go together.
        by_length: dict[int, list[int]] = {}
        for number in numbers:
            is_long = Random(f"length {number}").random() < _LONG_SHARE
            by_length.setdefault(self._long if is_long else self._short, []).append(number)
        targets: dict[int, TeacherTargets] = {}
        for length, some in by_length.items():
            for batch in batched(some, self.task.training.eval_batch_size):
                rows = answered_rows(base, self.task, [*map(self._start, batch)], length, True)
                targets.update(zip(batch, record_rows(base, self.task, rows), strict=True))
                advance(len(batch))
        return [targets[number] for number in numbers]

    def record_later(self, learner: Learner, number: int) -> list[TeacherTargets]:
        """Return the target that has a model do its task in a later turn as it does in the first.

        The list is empty if there is no task, or no room for one more exchange.

        Args:
            learner: The model in training, which is its own teacher here.
            number: Chooses the task's turn, and the exchange that comes before it.
        """
        prompts = self.prompts
        if not (prompts.turns and prompts.is_chat):
            return []
        turn = prompts.turns[number % len(prompts.turns)]
        later = prompts.asked_later(turn, number)
        if not fits(self.task.prompts, later):
            return []
        dialogue = self.task.prompts.dialogue
        answer = [*dialogue.tokens(turn.answer), learner.language_model.pad_token][: self._long]
        first = Row(self.task.question(turn.prompt) + answer, answer=len(answer))
        [targets] = record_rows(learner, self.task, [first])
        return [targets.after(self.task.question(later))]

    def _start(self, number: int) -> Row:
        """Encode a request, followed by any tokens that its answer is made to start with."""
        random = Random(f"start {number}")
        prompt, opening = self.prompts.request(number)
        task = self.task
        if self._thinking.prompts.dialogue.may_think and random.random() < _THINKING_SHARE:
            task, opening = self._thinking, ""
        if not fits(task.prompts, prompt):  # its general prompt alone is known to fit
            general = self.prompts.general
            return Row(self.task.question(general[number % len(general)]))
        count = min(random.randint(1, _OPENING_TOKENS), self._short - 1)
        started = task.prompts.dialogue.tokens(opening)[:count] if opening else []
        return Row(task.question(prompt) + started, answer=len(started))
