"""The strategies that keep outputs near a teacher's: `distill` for heads, `anchor` for text."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from curlora.config.strategies import AnchorSettings, DistillSettings
from curlora.data.texts import start_tokens, token_stream
from curlora.errors import InputError
from curlora.evaluation.drift import drift, kl_divergence
from curlora.methods.strategies.base import BuiltIn
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.tasks.base import Row, Task
from curlora.tasks.head import HeadTask
from curlora.training.trainer import Batch

_SAMPLED_AT_ONCE = 32


class Distill(BuiltIn[DistillSettings]):
    """Learning without Forgetting (Li and Hoiem, 2016), at temperature T.

    Adds weight x T^2 x the sum over earlier heads of KL(before || now). Each head's logits for the
    new rows are stored before the stage, so no second model runs.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        known: dict[str, set[str]] = {}
        for task in earlier:
            known.setdefault(task.data.task.head_name, set()).update(task.classes)
        self._before: dict[str, dict[Row, Tensor]] = {name: {} for name in known}
        for task in tasks if known else ():
            assert isinstance(task, HeadTask)
            features = task.features(learner, task.rows)
            for name, classes in known.items():
                logits = learner.heads[name](features).detach()[:, : len(classes)]
                self._before[name].update(zip(task.rows, logits, strict=True))

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        terms = []
        for name, noted in self._before.items():
            before = torch.stack([noted[row] for row in batch.rows])
            now = learner.heads[name](batch.hidden)[:, : before.shape[1]]
            terms.append(
                kl_divergence(
                    before / self.settings.temperature, now / self.settings.temperature
                ).mean()
            )
        if not terms:
            return {}
        return {
            "distill": self.settings.weight
            * self.settings.temperature**2
            * torch.stack(terms).sum()
        }


class Anchor(BuiltIn[AnchorSettings]):
    """Adds weight x the mean KL(base || now) of the next token, over passages of general text."""

    def begin(self, learner: Learner) -> None:
        if not learner.adapter.can_be_disabled:
            raise InputError("`anchor` needs the base model, which this adapter alters.")
        if self.settings.length > (limit := learner.model.max_length or self.settings.length):
            raise InputError(f"anchor: the model reads at most {limit} tokens. Lower `length`.")
        self._passages = self._cut(learner, self.text) if self.text is not None else []

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        if self.text is None:
            if "passages" not in self.state:
                self.state["passages"] = torch.tensor(self._sample(learner))
            self._passages = self.state["passages"].tolist()

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        random = learner.random(batch.task.name, "anchor", batch.step)
        drawn = torch.randperm(len(self._passages), generator=random)[: self.settings.batch_size]
        passages = [self._passages[index] for index in drawn]
        return {
            "anchor": self.settings.weight
            * batch.mean_over(passages, partial(_mean_drift, learner))
        }

    def _cut(self, learner: Learner, text: str) -> list[list[int]]:
        """Draw passages from the user's text."""
        encoder = learner.model.raw_tokenizer
        prefix, tokens = start_tokens(encoder), list(token_stream(encoder, text))
        if not tokens:
            raise InputError("anchor: its text is empty. Give it another, or none.")
        room = max(1, self.settings.length - len(prefix))
        starts = range(0, max(1, len(tokens) - room + 1), room)
        drawn = torch.randperm(len(starts), generator=learner.random("anchor"))[
            : self.settings.passages
        ]
        return [prefix + tokens[starts[index] : starts[index] + room] for index in drawn]

    def _sample(self, learner: Learner) -> list[list[int]]:
        """Have the base model write the passages."""
        model, new = learner.model, self.settings.length - 1
        bos = model.tokenizer.bos_token_id
        start = [model.pad_token if bos is None else int(bos)]
        passages: list[list[int]] = []
        with learner.adapter.disabled():
            while missing := min(_SAMPLED_AT_ONCE, self.settings.passages - len(passages)):
                samples = generate(model, [start] * missing, new, (), do_sample=True, top_k=0)
                passages += [start + sample for sample in samples]
        return passages


def _mean_drift(learner: Learner, passages: Sequence[list[int]]) -> Tensor:
    """Return each passage's mean drift. All passages have the same length."""
    lengths = [len(passage) for passage in passages]
    return drift(learner, passages, lengths).view(len(passages), -1).mean(1)
