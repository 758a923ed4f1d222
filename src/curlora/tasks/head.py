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
from curlora.store.measurements import Predictions
from curlora.tasks.base import Row, Task, longest_length, score_logits


def token_hash(row: Row) -> int:
    """Return the hash by which a ridge head knows a row."""
    return stream_seed(0, *row.tokens)


class HeadTask(Task):
    """A classification task that trains a linear head on the model's features."""

    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the task settings that training depends on: the classes and the head's name."""
        return {"classes": data.classes, "head": data.task.head_name}

    @property
    def head_name(self) -> str:
        """The key of this task's head in `Learner.heads`. Several tasks may share a head."""
        return self.data.task.head_name

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Encode each example as one row, with its class index, or -1 for an unknown label."""
        index = {name: number for number, name in enumerate(self.classes)}
        encoded = encode_examples(self.tokenizer.raw, examples, self.training)
        return [
            Row(row.tokens, index.get(example.label, -1))
            for example, row in zip(examples, encoded, strict=True)
        ]

    def begin_training(self, learner: Learner) -> None:
        """Give the learner a trainable head for this task, or add classes to a shared head."""
        seed = stream_seed(learner.seed, self.name, "head")
        head = Head.new(self.classes, learner.model.width, self.training, seed)
        head.to(learner.model.device)
        shared = learner.heads.get(self.head_name)
        if shared:
            head = shared.extended(head)
        learner.heads[self.head_name] = head.requires_grad_()

    def rows_to_precompute(self, learner: Learner) -> int:
        """Return the number of training rows if their features are yet to be cached, else 0."""
        is_due = self._trains_on_cache(learner) and self.rows[-1].base_features is None
        return len(self.rows) if is_due else 0

    def precompute(self, learner: Learner, advance: Advance) -> None:
        """Compute the training rows' features, which are cached if only heads are trained."""
        self.features(learner, self.rows, advance)

    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """Return the head's input features for the rows, from the cache where that is valid."""
        cached = [row.base_features for row in rows if row.base_features is not None]
        if self._trains_on_cache(learner) and len(cached) == len(rows):
            return torch.stack(cached)
        return self._last_states(learner, rows, width or longest_length(rows))

    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        """Apply the task's head to features, and return logits of shape (rows, head's classes)."""
        logits: Tensor = learner.heads[self.head_name](hidden)
        return logits

    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        """Return each row's cross-entropy over all the head's classes, with shape (rows,)."""
        logits = self.logits(learner, hidden)
        outputs = learner.heads[self.head_name].classes
        targets = torch.tensor([outputs.index(self.classes[row.label]) for row in rows])
        targets = targets.to(logits.device, non_blocking=logits.is_cuda)  # unsafe on Apple's GPUs
        return cross_entropy(logits, targets, reduction="none")

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Classify each example of a split with the learner's head, and score the predictions."""
        return self.predict_with(learner.heads[self.head_name], learner, split, advance)

    def predict_with(
        self, head: Head, learner: Learner, split: Split, advance: Advance = ignore
    ) -> Predictions:
        """Classify each example of a split with a given head, and score the predictions.

        Args:
            head: The classifier, which need not be one of the learner's heads.
            learner: The model that gives the features.
            split: The examples.
            advance: Called with the number of rows that each batch finished.
        """
        head = head.without(self.data.retired)
        with torch.no_grad():
            logits = head(self.features(learner, self.encoded(split), advance))
        return score_logits(split.examples, logits, head.classes)

    def add_rows(self, head: RidgeHead, learner: Learner, advance: Advance = ignore) -> RidgeHead:
        """Return a copy of a ridge head, with this task's training rows added to its sums.

        Args:
            head: The head to add to. The copy still has to be solved.
            learner: The model that gives the rows' features.
            advance: Called with the number of rows that each batch finished.
        """
        labels = [self.classes[row.label] for row in self.rows]
        hashes = list(map(token_hash, self.rows))
        return head.add(self.features(learner, self.rows, advance), labels, self.classes, hashes)

    def features(self, learner: Learner, rows: list[Row], advance: Advance = ignore) -> Tensor:
        """Return the rows' features in evaluation mode, of shape (rows, hidden size), on the CPU.

        Args:
            learner: The model to run. If the learner trains only heads, the features are cached on
                the rows.
            rows: All the encoded rows of a split.
            advance: Called with the number of rows that each batch finished.
        """
        is_frozen = not learner.changes_model
        if is_frozen and rows[-1].base_features is not None:
            return torch.stack([row.base_features for row in rows])  # type: ignore[misc]
        order = list(range(len(rows)))
        if not learner.model.packs and self.training.readout == "last_token":
            order.sort(key=lambda row: len(rows[row].tokens))  # so that little is padding

        def batch_features(batch: Sequence[Row]) -> list[Tensor]:
            last_states = partial(self._last_states, learner, width=longest_length(batch))
            return [part.cpu() for part in retry_on_oom(last_states, batch)]

        with learner.model.eval_mode():
            parts = self.map_batches(batch_features, [rows[row] for row in order], advance)
        features = torch.cat(parts)[torch.tensor(order).argsort()]
        if is_frozen:
            for row, vector in zip(rows, features, strict=True):
                row.base_features = vector
        return features

    def _trains_on_cache(self, learner: Learner) -> bool:
        """Return whether training can use cached features, because they never change.

        That needs a frozen model, no dropout, and a readout that does not depend on padding.
        """
        # A padded position's state depends on the batch, which differs in training and evaluation.
        varies = self.training.dropout or self.training.readout == "last_position"
        return not (learner.changes_model or varies)

    def _last_states(self, learner: Learner, rows: Sequence[Row], width: int) -> Tensor:
        """Run the model, and return one feature vector per row, as the `readout` setting says.

        Under `last_position`, the rows are padded to `width` and the last position is read.
        """
        sequences = [row.tokens for row in rows]
        if self.training.readout == "last_token":
            return learner.model.features(sequences)
        return learner.language_model.hidden_at_padded_end(
            sequences, width, self.training.padding_side
        )
