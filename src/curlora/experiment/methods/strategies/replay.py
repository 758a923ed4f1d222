"""Experience replay: every step also trains on a few remembered rows of earlier tasks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from curlora.config import file_name
from curlora.config.strategies import ReplaySettings
from curlora.experiment.methods.strategies.base import BuiltIn
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, add_prefix, strip_prefix
from curlora.tasks.base import Row, Task, longest_length
from curlora.training.step import Batch


class Replay(BuiltIn[ReplaySettings]):
    """Experience replay: adds weight x the mean loss of a batch drawn from a replay buffer.

    The buffer is shared equally among the earlier tasks, and within a task among its classes.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Load the earlier tasks' rows into the replay buffer, and make those tasks trainable."""
        self._earlier = earlier
        self.memory = [(task, row) for task in earlier for row in self._buffered_rows(task)]
        for task in earlier:
            task.begin_training(learner)

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted mean loss of a random batch of the buffer, or {} if it is empty."""
        if not self.memory:
            return {}
        random = learner.random(batch.task.name, "replay", batch.step)
        drawn = torch.randperm(len(self.memory), generator=random)
        count = self.settings.batch_size or len(batch.whole)
        rows = [self.memory[index] for index in drawn[:count]]
        width = longest_length([row for _, row in rows])
        loss = batch.mean_over(rows, partial(_replay_losses, learner, width))
        return {"replay": self.settings.weight * loss}

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Add a class-balanced sample of each new task to the buffer, and trim to equal shares."""
        for task in tasks:
            order = torch.randperm(len(task.rows), generator=learner.random(task.name, "memory"))
            kept = _interleave_classes(task.rows, order.tolist())[: self.settings.size]
            entry = {"indices": torch.tensor(kept)}
            if learner.may_store_text:
                entry |= _as_tensors([task.rows[index] for index in kept])
            self.state.update(add_prefix(file_name(task.name), entry))
        seen = [*self._earlier, *tasks]
        for position, task in enumerate(seen):
            share = len(range(position, self.settings.size, len(seen)))
            entry = strip_prefix(file_name(task.name), self.state)
            self.state.update(
                add_prefix(file_name(task.name), {k: entry[k][:share] for k in entry})
            )

    def _buffered_rows(self, task: Task) -> list[Row]:
        """Return a task's rows in the replay buffer.

        They are rebuilt from stored tokens if there are any, so the task's file may be gone.
        Otherwise they are looked up by index.
        """
        entry = {k: v.tolist() for k, v in strip_prefix(file_name(task.name), self.state).items()}
        if "tokens" not in entry:
            return [task.rows[index] for index in entry["indices"]]
        columns = (entry[key] for key in ("tokens", "lengths", "labels", "answers"))
        return [Row(ids[:n], label, answer) for ids, n, label, answer in zip(*columns, strict=True)]


def _interleave_classes(rows: list[Row], order: list[int]) -> list[int]:
    """Return the row indices in `order` interleaved by class, so that any prefix is balanced."""
    by_class = defaultdict(list)
    for index in order:
        by_class[rows[index].label].append(index)
    return [index for index in chain(*zip_longest(*by_class.values())) if index is not None]


def _as_tensors(rows: list[Row]) -> Tensors:
    """Return rows as tensors to store: padded tokens, lengths, labels and answer lengths."""
    return {
        "tokens": pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True),
        "lengths": torch.tensor([len(row.tokens) for row in rows]),
        "labels": torch.tensor([row.label for row in rows]),
        "answers": torch.tensor([row.answer for row in rows]),
    }


def _replay_losses(learner: Learner, width: int, remembered: Sequence[tuple[Task, Row]]) -> Tensor:
    """Return the loss of each replayed row, computed by the task that the row belongs to."""
    by_task = defaultdict(list)
    for task, row in remembered:
        by_task[task].append(row)
    return torch.cat(
        [
            task.losses(learner, rows, task.read(learner, rows, width))
            for task, rows in by_task.items()
        ]
    )
