"""Train one stage a batch at a time, so that it can be saved and resumed after any step."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curlora.config import TrainingConfig
from curlora.data.examples import batched
from curlora.hashing import stream_seed
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError, Tensors, is_out_of_memory, seeded
from curlora.runtime import runtime
from curlora.tasks.base import Row, Task
from curlora.training.cuda_graphs import CudaGraphs
from curlora.training.loss_scale import LossScale
from curlora.training.step import Batch, StepHooks

# Reading a loss makes the host wait for the GPU, so several are read at once.
_STEPS_BETWEEN_CHECKS = 16


class Trainer(ABC):
    """Base class that fits a learner to one stage's tasks, one step at a time.

    A subclass sets `steps`, and the runner calls `step` that many times.

    Args:
        learner: The learner to train.
        tasks: The stage's tasks.
        hooks: What the strategies do at each step.
    """

    steps: int

    def __init__(self, learner: Learner, tasks: Sequence[Task], hooks: StepHooks) -> None:
        self.learner = learner
        self.tasks = tasks
        self.hooks = hooks
        self.tokens = 0
        self.log: list[dict[str, Any]] = []
        """For each step taken: its task, loss, and whatever else was measured."""

    @abstractmethod
    def step(self) -> None:
        """Take the next training step, and append the step's entry to `log`."""

    @property
    def checked(self) -> int:
        """The number of log entries whose losses have been read as floats and checked."""
        return len(self.log)

    def check(self) -> None:  # noqa: B027
        """Read the pending losses into the log, and raise `DivergedError` if one is not finite."""

    def state(self) -> Tensors:
        """Return what a resumed trainer needs besides the weights, the log and the token count."""
        return {}

    def load(self, state: Tensors) -> None:  # noqa: B027
        """Restore the trainer from the tensors that `state` returned, to resume training."""


class GradientDescent(Trainer):
    """Trains a stage with a new AdamW optimizer.

    A step's rows, learning rate and dropout seed are all derived from the step's number.
    """

    betas = (0.9, 0.999)

    def __init__(self, learner: Learner, tasks: Sequence[Task], hooks: StepHooks) -> None:
        super().__init__(learner, tasks, hooks)
        self._batches = stage_batches(learner, tasks)
        self.steps = len(self._batches)
        adapter_parameters = list(learner.adapter.parameters().values())
        head_parameters = list(learner.trainable_heads().values())
        self._parameters = adapter_parameters + head_parameters
        self._optimizer = torch.optim.AdamW(
            [{"params": adapter_parameters}, {"params": head_parameters}],
            betas=self.betas,
            fused=learner.model.device.type in ("cpu", "cuda"),
        )
        self._parts = 1
        self._scale = LossScale(learner)
        self._graphs = _graphs_for(learner, tasks)
        self._unread: list[dict[str, Any]] = []

    def step(self) -> None:
        """Take one optimizer step on the next batch, and log the learning rate and the losses."""
        batch = self._batches[len(self.log)]
        training = batch.task.training
        factor = lr_multiplier(training, batch.step, self.steps)
        rates = (training.learning_rate * factor, training.head_learning_rate * factor)
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group.update(lr=rate, eps=training.adam_epsilon, weight_decay=training.weight_decay)

        losses = self._scale.backward(partial(self._shared_gradient, batch), self._parameters)
        self._call_hook(self.hooks.before_update, batch)
        if training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, training.max_grad_norm)
        self._optimizer.step()
        self._call_hook(self.hooks.after_update, batch)
        if self.hooks.has_update_hooks:  # a GPU may not repeat a hook's sums exactly
            runtime().copy_from_first(self._parameters)
        self.learner.adapter.after_step()
        self._optimizer.zero_grad()

        self.tokens += sum(len(row.tokens) for row in batch.whole)
        rate = rates[0] if self.learner.changes_model else rates[1]
        self.log.append({"task": batch.task.name, "learning_rate": rate, **losses})
        self._unread.append(self.log[-1])
        self._scale.after_step(len(self.log))
        if len(self.log) % _STEPS_BETWEEN_CHECKS == 0:
            self.check()
        if len(self.log) == self.steps:
            self._graphs = None  # what follows the stage may need their memory

    @property
    def checked(self) -> int:
        """The number of log entries whose losses have been read from the device and checked."""
        return len(self.log) - len(self._unread)

    def check(self) -> None:
        """Convert the pending losses in the log to floats, and check that they are finite.

        Raises:
            DivergedError: A loss is not finite. The log entries after that step are deleted.
        """
        unread, self._unread = self._unread, []
        for entry in unread:
            entry.update({key: float(entry[key]) for key in entry if key != "task"})
        for step, entry in enumerate(unread, start=len(self.log) - len(unread) + 1):
            if not all(abs(entry[key]) < torch.inf for key in entry if key != "task"):
                del self.log[step:]
                raise DivergedError(f"the loss is not finite at step {step} of {entry['task']}")

    def _call_hook(self, hook: Callable[[Learner, Batch], None], batch: Batch) -> None:
        """Call a strategy's hook in training mode, with random numbers that depend on the step."""
        if not self.hooks.has_update_hooks:  # changing the mode takes a millisecond
            return
        learner, task = self.learner, batch.task
        seed = stream_seed(learner.seed, task.name, hook.__name__, batch.step)
        with (
            learner.model.training(dropout=task.training.dropout),
            seeded(seed, learner.model.device),
        ):
            hook(learner, batch)

    def _shared_gradient(self, batch: Batch, scale: float) -> dict[str, Any]:
        """Compute a batch's gradients across all ranks, and return the batch's losses by name.

        Each rank takes a part of the batch, and the ranks' gradients and losses are summed.
        """
        processes = runtime()
        if processes.world_size == 1:
            return self._gradient(batch, scale)  # its losses stay on the device until checked
        parts = batch.split(processes.world_size)

        def this_rank_losses() -> dict[str, float]:
            if processes.rank >= len(parts):
                return {}
            losses = self._gradient(parts[processes.rank], scale)
            return {name: float(loss) for name, loss in losses.items()}

        totals: dict[str, float] = defaultdict(float)
        for losses in processes.gather(this_rank_losses):
            for name, loss in losses.items():
                totals[name] += loss
        processes.sum_gradients(self._parameters)
        return totals

    def _gradient(self, batch: Batch, scale: float) -> dict[str, Tensor]:
        """Accumulate the gradients of the loss times `scale`, and return the losses by name.

        If memory runs out, retry: first without CUDA graphs, then with twice as many micro-batches
        each time.
        """
        while True:
            try:
                return self._gradient_in_parts(batch, scale)
            except (RuntimeError, MemoryError) as error:
                can_shrink = self._graphs or self._parts < len(batch.rows)
                if not (is_out_of_memory(error) and can_shrink):
                    raise
            self._optimizer.zero_grad()
            self.learner.model.network.zero_grad()
            if self._graphs:
                self._graphs = None  # they hold on to memory of their own
            else:
                self._parts *= 2

    def _gradient_in_parts(self, batch: Batch, scale: float) -> dict[str, Tensor]:
        """Run forward and backward passes on each micro-batch, accumulating the gradients.

        Returns:
            The task's loss and the strategies' losses by name, unscaled and detached. Each
            micro-batch is weighted by its share of the step's rows.
        """
        learner, task = self.learner, batch.task
        seed = stream_seed(learner.seed, task.name, "dropout", batch.step) + batch.part
        totals: dict[str, Any] = defaultdict(float)
        with (
            learner.model.training(dropout=task.training.dropout),
            seeded(seed, learner.model.device),
        ):
            for part in batch.split(self._parts):
                with learner.model.use_graph_forward(self._graphs.hidden if self._graphs else None):
                    part = replace(part, hidden=task.read(learner, part.rows, part.width))
                terms = {"loss": task.losses(learner, part.rows, part.hidden).mean()}
                terms |= self.hooks.losses(learner, part)
                trained = [term.float() for term in terms.values() if term.requires_grad]
                torch.autograd.backward([term * (part.share * scale) for term in trained])
                for name, term in terms.items():
                    totals[name] += term.detach() * part.share
        return totals

    def state(self) -> Tensors:
        """Return what resuming needs: AdamW's state, the loss scale and the memory settings.

        The memory settings are the number of micro-batches, and whether CUDA graphs are in use.
        """
        moments = self._optimizer.state_dict()["state"]
        state: Tensors = {}
        for index, tensors in moments.items():
            for name, value in tensors.items():
                state[f"{index}/{name}"] = value
        state["loss_scale"] = torch.tensor(self._scale.value)
        has_graphs = torch.tensor(self._graphs is not None)
        return state | {"parts": torch.tensor(self._parts), "graphs": has_graphs}

    def load(self, state: Tensors) -> None:
        """Restore the optimizer, the loss scale and the memory settings that `state` returned."""
        self._parts = int(state["parts"])
        self._scale.value = float(state.get("loss_scale", self._scale.value))
        if not state.get("graphs"):
            self._graphs = None
        moments: dict[int, Tensors] = defaultdict(dict)
        for key in state.keys() - {"parts", "graphs", "loss_scale"}:
            index, name = key.split("/")
            moments[int(index)][name] = state[key]
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})


def stage_batches(learner: Learner, tasks: Sequence[Task]) -> list[Batch]:
    """Return every training batch of a stage, in order.

    Each task runs for its own number of epochs, and several tasks are interleaved at random.

    Args:
        learner: Supplies the seed. If it trains only heads, tasks without a head are left out.
        tasks: The stage's tasks.
    """
    tasks = [task for task in tasks if task.data.task.spec.has_head or learner.changes_model]
    if not tasks:
        return []
    streams = [_batches_of(learner, task) for task in tasks]
    steps = torch.tensor([task.training.steps(len(task.rows)) for task in tasks])
    turns = torch.arange(len(tasks)).repeat_interleave(steps)
    turns = turns[torch.randperm(len(turns), generator=learner.random("interleaving"))]
    return [Batch(tasks[t], step, next(streams[t])) for step, t in enumerate(turns.tolist())]


def _batches_of(learner: Learner, task: Task) -> Iterator[list[Row]]:
    """Yield a task's training batches for all epochs, reshuffled each epoch if `shuffle` is on."""
    rows = task.rows
    training = task.training
    for epoch in range(training.epochs):
        if training.shuffle:
            order = torch.randperm(len(rows), generator=learner.random(task.name, "order", epoch))
            rows = [task.rows[index] for index in order.tolist()]
        yield from map(list, batched(rows, training.batch_size))


def lr_multiplier(training: TrainingConfig, step: int, steps: int) -> float:
    """Return the learning-rate schedule's multiplier at a step, between 0 and 1.

    The schedule is either constant, or a linear warm-up followed by a linear or cosine decay.

    Args:
        training: Supplies the schedule and the warm-up.
        step: The step's number, from 0.
        steps: The number of steps in the stage.
    """
    if training.schedule == "constant":
        return 1.0
    warmup = training.warmup(steps)
    if step < warmup:
        return step / warmup
    done = min(1.0, (step - warmup) / max(1, (training.schedule_steps or steps) - warmup))
    return (1 + math.cos(math.pi * done)) / 2 if training.schedule == "cosine" else 1 - done


def _graphs_for(learner: Learner, tasks: Sequence[Task]) -> CudaGraphs | None:
    """Return `CudaGraphs` for a stage, or None if the adapter, model or dropout rules them out."""
    is_fixed = learner.adapter.supports_cuda_graphs and not any(t.training.dropout for t in tasks)
    if is_fixed and isinstance(learner.model, LanguageModel) and CudaGraphs.supports(learner.model):
        return CudaGraphs(learner.model, {**learner.adapter.parameters()})
    return None
