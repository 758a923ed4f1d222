"""`anchor`: keep the model near its base on general text, or in general chats."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curlora.chat.open_prompts import usual_system_prompt
from curlora.config.strategies import AnchorSettings
from curlora.data.examples import right_answer, spread
from curlora.data.texts import end_tokens, masked_count, start_tokens, token_stream
from curlora.errors import InputError
from curlora.experiment.methods.strategies.base import BuiltIn
from curlora.hashing import stream_seed
from curlora.model.encoder import Encoder
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.model.tensors import seeded
from curlora.tasks.base import Task
from curlora.tasks.prompted import PromptedTask
from curlora.training.crossed import MOST_TURNS, Turn
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.divergence import drift
from curlora.training.fresh import SAMPLED_AT_ONCE, FreshSamples
from curlora.training.pool import general_prompts
from curlora.training.step import Batch
from curlora.training.teacher_targets import distillation_losses


class Anchor(BuiltIn[AnchorSettings]):
    """Adds weight x the mean KL(base || now) of next or masked tokens, on general text."""

    def begin(self, learner: Learner) -> None:
        """Check that the model supports the anchor, and cut any anchor text into passages."""
        if not learner.adapter.can_be_disabled:
            raise InputError("`anchor` needs the base model, which this adapter alters.")
        limit = learner.model.max_length
        if limit and self.settings.length > limit:
            raise InputError(f"anchor: the model reads at most {limit} tokens. Lower `length`.")
        for key in ("chat", "system"):
            if getattr(self.settings, key) and not learner.model.tokenizer.chat_template:
                raise InputError(f"anchor: `{key}` needs a model with a chat template. Remove it.")
        self._text = self.text
        if self.text is None and isinstance(learner.model, Encoder):  # it cannot generate text
            self._text = " ".join(prompt.texts[0] for prompt in general_prompts(is_chat=False))
        self._passages: list[Any] = (
            [] if self._text is None else self._passages_from_text(learner, self._text)
        )

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Prepare the stage's passages, sampling them from the base model if there is no text.

        With `fresh`, new passages are sampled during training instead.
        """
        settings = self.settings
        write = partial(self._generate_passages, learner, stage=tasks[0].name)
        self._fresh = FreshSamples(write, settings.batch_size)
        if settings.chat:
            self._crossed = self._crossed_targets(learner, tasks)
        if settings.fresh or self._text is not None:
            return
        if settings.chat:
            self._passages = write(0, settings.passages)
            return
        if "passages" not in self.state:
            self.state["passages"] = torch.tensor(
                self._sample_unprompted(learner, settings.passages)
            )
        self._passages = self.state["passages"].tolist()

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted KL divergence from the base model, on this step's passages."""
        if self.settings.fresh:
            passages = self._fresh.of(batch.step)
        else:
            random = learner.random(batch.task.name, "anchor", batch.step)
            drawn = torch.randperm(len(self._passages), generator=random)
            passages = [self._passages[index] for index in drawn[: self.settings.batch_size]]
        if self.settings.chat:
            crossed = self._crossed
            passages = [*passages, *crossed.record_later(learner, batch.step)]
            loss = batch.mean_over(passages, partial(distillation_losses, learner, crossed.task))
        else:
            loss = batch.mean_over(passages, partial(_mean_drift, learner))
        return {"anchor": self.settings.weight * loss}

    def _generate_passages(self, learner: Learner, first: int, count: int, stage: str) -> list[Any]:
        """Return `count` passages sampled from the base model, or teacher targets under `chat`.

        Sampling is seeded by `stage` and by `first`, the first passage's index, so a resumed run
        gets the same passages.
        """
        with seeded(stream_seed(learner.seed, "anchor", stage, first), learner.model.device):
            if not self.settings.chat:
                return self._sample_unprompted(learner, count)
            with learner.adapter.disabled():
                return self._crossed.record_base(learner, range(first, first + count))

    def _crossed_targets(self, learner: Learner, tasks: Sequence[Task]) -> CrossedTargets:
        """Return the general prompts in this stage's order, crossed with the rows of its tasks."""
        pool = general_prompts(is_chat=True)
        order = torch.randperm(len(pool), generator=learner.random("anchor", tasks[0].name))
        turns = [
            Turn.of(task.data, row, right_answer(task.data, row))
            for task in tasks
            if isinstance(task, PromptedTask) and task.data.task.chat
            for row in spread(task.data.train.examples, MOST_TURNS)
        ]
        system = self.settings.system
        if system is None:
            system = usual_system_prompt([turn.prompt for turn in turns])
        general = [pool[index] for index in order]
        return CrossedTargets(
            general, turns, system, tasks[0].tokenizer, True, self.settings.length
        )

    def _passages_from_text(self, learner: Learner, text: str) -> list[list[int]]:
        """Tokenize a text, and return a random sample of non-overlapping, equally long passages."""
        tokenizer = learner.model.raw_tokenizer
        prefix = start_tokens(tokenizer)
        tokens = list(token_stream(tokenizer, text))
        if not tokens:
            raise InputError("anchor: its text is empty. Give it another, or none.")
        suffix = end_tokens(tokenizer) if isinstance(learner.model, Encoder) else []
        room = max(1, self.settings.length - len(prefix + suffix))
        starts = range(0, max(1, len(tokens) - room + 1), room)
        order = torch.randperm(len(starts), generator=learner.random("anchor"))
        drawn = order[: self.settings.passages]
        return [prefix + tokens[starts[index] : starts[index] + room] + suffix for index in drawn]

    def _sample_unprompted(self, learner: Learner, count: int) -> list[list[int]]:
        """Return `count` token sequences sampled from the base model without a prompt."""
        model = learner.language_model
        new_tokens = self.settings.length - 1
        bos = model.tokenizer.bos_token_id
        start = [model.pad_token if bos is None else int(bos)]
        passages: list[list[int]] = []
        with learner.adapter.disabled():
            while missing := min(SAMPLED_AT_ONCE, count - len(passages)):
                samples = generate(
                    model, [start] * missing, new_tokens, (), do_sample=True, top_k=0
                )
                passages += [start + sample for sample in samples]
        return passages


def _mean_drift(learner: Learner, passages: Sequence[list[int]]) -> Tensor:
    """Return each passage's mean KL(base || learner). All passages must have the same length."""
    length = len(passages[0])
    count = masked_count(length - 2) if isinstance(learner.model, Encoder) else length
    return drift(learner, passages, [count] * len(passages)).view(len(passages), -1).mean(1)
