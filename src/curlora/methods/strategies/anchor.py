"""Keep the model's next-token distribution on general text near the base model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from curlora.data.windows import start_tokens, token_stream
from curlora.engine.batches import Batch
from curlora.engine.formats import Task
from curlora.engine.generation import generate
from curlora.engine.learner import Learner
from curlora.errors import InputError
from curlora.methods.strategies.base import Strategy
from curlora.methods.strategies.divergence import kl_divergence

_SAMPLED_AT_ONCE = 32


@dataclass
class Anchor(Strategy):
    """Adds weight x the mean over a few passages' tokens of KL(base || now)."""

    weight: float
    text: str | None
    passages: int
    length: int
    batch_size: int

    def begin(self, learner: Learner) -> None:
        if not learner.adapter.can_be_disabled:
            raise InputError("`anchor` needs the base model, which this adapter alters.")
        if self.length > (limit := learner.model.max_length or self.length):
            raise InputError(f"anchor: the model reads at most {limit} tokens. Lower `length`.")
        self._passages = self._cut(learner, self.text) if self.text is not None else []

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        if self.text is None:
            if "passages" not in self.state:
                self.state["passages"] = torch.tensor(self._sample(learner))
            self._passages = self.state["passages"].tolist()

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        random = learner.random(batch.task.name, "anchor", batch.step)
        drawn = torch.randperm(len(self._passages), generator=random)[: self.batch_size]
        passages = [self._passages[index] for index in drawn]
        return {"anchor": self.weight * batch.mean_over(passages, partial(_drift, learner))}

    def _cut(self, learner: Learner, text: str) -> list[list[int]]:
        encoder = learner.model.encoder
        prefix, tokens = start_tokens(encoder), list(token_stream(encoder, text))
        if not tokens:
            raise InputError("anchor: its text is empty. Give it another, or none.")
        room = max(1, self.length - len(prefix))
        starts = range(0, max(1, len(tokens) - room + 1), room)
        drawn = torch.randperm(len(starts), generator=learner.random("anchor"))[: self.passages]
        return [prefix + tokens[starts[index] : starts[index] + room] for index in drawn]

    def _sample(self, learner: Learner) -> list[list[int]]:
        model, new = learner.model, self.length - 1
        bos = model.tokenizer.bos_token_id
        start = [model.pad_token if bos is None else int(bos)]
        passages: list[list[int]] = []
        with learner.adapter.disabled():
            while missing := min(_SAMPLED_AT_ONCE, self.passages - len(passages)):
                samples = generate(model, [start] * missing, new, (), do_sample=True, top_k=0)
                passages += [start + sample for sample in samples]
        return passages


def _drift(learner: Learner, passages: Sequence[list[int]]) -> Tensor:
    """The mean divergence within each passage. All have one length."""
    model, lengths = learner.model, [len(passage) for passage in passages]
    with model.scoring(), learner.adapter.disabled():
        base = model.logits(model.hidden(passages, lengths))
    now = model.logits(model.hidden(passages, lengths))
    return kl_divergence(base, now).view(len(passages), -1).mean(1)
