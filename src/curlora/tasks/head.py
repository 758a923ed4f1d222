"""The `head` format: a linear classifier on the model's features, as in the paper."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from curlora.data.examples import Example, Split, TaskData
from curlora.data.tokenization import encode_examples
from curlora.hashing import stream_seed
from curlora.model.head import Head
from curlora.model.learner import Learner
from curlora.model.ridge import RidgeHead
from curlora.model.tensors import retry_on_oom
from curlora.progress import Advance, ignore
from curlora.store.types import Predictions
from curlora.tasks.base import Row, Task, score_logits, widest


class HeadTask(Task):
    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        return {"classes": data.classes, "head": data.task.head_name}

    @property
    def head_name(self) -> str:
        return self.data.task.head_name

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        index = {name: number for number, name in enumerate(self.classes)}
        encoded = encode_examples(self.tokenizer.raw, examples, self.training)
        return [
            Row(row.tokens, index.get(example.label, -1))
            for example, row in zip(examples, encoded, strict=True)
        ]

    def begin_training(self, learner: Learner) -> None:
        seed = stream_seed(learner.seed, self.name, "head")
        head = Head.new(self.classes, learner.model.width, self.training, seed)
        head.to(learner.model.device)
        if shared := learner.heads.get(self.head_name):
            head = shared.extended(head)
        learner.heads[self.head_name] = head.requires_grad_()

    def rows_to_precompute(self, learner: Learner) -> int:
        is_due = self._trains_on_cache(learner) and self.rows[-1].base_features is None
        return len(self.rows) if is_due else 0

    def precompute(self, learner: Learner, advance: Advance) -> None:
        self.features(learner, self.rows, advance)

    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        known = [row.base_features for row in rows if row.base_features is not None]
        if self._trains_on_cache(learner) and len(known) == len(rows):
            return torch.stack(known)
        return self._last_states(learner, rows, width or widest(rows))

    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        logits: Tensor = learner.heads[self.head_name](hidden)
        return logits

    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        logits, outputs = self.logits(learner, hidden), learner.heads[self.head_name].classes
        targets = torch.tensor([outputs.index(self.classes[row.label]) for row in rows])
        targets = targets.to(logits.device, non_blocking=logits.is_cuda)  # unsafe on Apple's GPUs
        return cross_entropy(logits, targets, reduction="none")

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        return self.predict_with(learner.heads[self.head_name], learner, split, advance)

    def predict_with(
        self, head: Head, learner: Learner, split: Split, advance: Advance = ignore
    ) -> Predictions:
        """Like `predict`, but with a head that need not be the learner's."""
        with torch.no_grad():
            logits = head(self.features(learner, self.encoded(split), advance))
        return score_logits(split.examples, logits, head.classes)

    def add_rows(self, head: RidgeHead, learner: Learner, advance: Advance = ignore) -> RidgeHead:
        """Return `head` with the training rows added to its sums."""
        labels = [self.classes[row.label] for row in self.rows]
        hashes = [stream_seed(0, *row.tokens) for row in self.rows]
        return head.add(self.features(learner, self.rows, advance), labels, self.classes, hashes)

    def features(self, learner: Learner, rows: list[Row], advance: Advance = ignore) -> Tensor:
        """Return a split's (rows, width) hidden states on the CPU. The base model's are cached."""
        is_fixed = not learner.changes_model
        if is_fixed and rows[-1].base_features is not None:
            return torch.stack([row.base_features for row in rows])  # type: ignore[misc]
        order = list(range(len(rows)))
        if not learner.model.packs and self.training.readout == "last_token":
            order.sort(key=lambda row: len(rows[row].tokens))  # so that little is padding

        def read(some: Sequence[Row]) -> list[Tensor]:
            last_states = partial(self._last_states, learner, width=widest(some))
            return [part.cpu() for part in retry_on_oom(last_states, some)]

        with learner.model.eval_mode():
            parts = self.map_batches(read, [rows[row] for row in order], advance)
        features = torch.cat(parts)[torch.tensor(order).argsort()]
        if is_fixed:
            for row, vector in zip(rows, features, strict=True):
                row.base_features = vector
        return features

    def _trains_on_cache(self, learner: Learner) -> bool:
        # What a padded position holds depends on its batch, and training's are not evaluation's.
        varies = self.training.dropout or self.training.readout == "last_position"
        return not (learner.changes_model or varies)

    def _last_states(self, learner: Learner, rows: Sequence[Row], width: int) -> Tensor:
        sequences = [row.tokens for row in rows]
        if self.training.readout == "last_token":
            return learner.model.features(sequences)
        return learner.language_model.hidden_at_padded_end(
            sequences, width, self.training.padding_side
        )
