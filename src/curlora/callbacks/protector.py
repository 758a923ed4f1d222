"""Add the gradients of a KL penalty towards the base model to each step of a user's Trainer."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import TrainerCallback

from curlora.callbacks.live import LiveModel
from curlora.data.examples import batched
from curlora.errors import InputError
from curlora.hashing import stream_seed
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import seeded
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.fresh import FreshSamples
from curlora.training.teacher_targets import TeacherTargets, distillation_losses

_MIN_BATCH_SIZE = 4  # these rows are short, so as many fit beside any batch size
_MAX_RECORDED = 4096  # teacher targets, of 30 kB each


class Protector(TrainerCallback):
    """Before each step's own batches, backpropagates weight x KL(base || model) on general prompts.

    The gradients add to those of the batches, as under gradient accumulation. So the term counts
    once a step, however the trainer scales its loss, and is clipped and synchronised with the rest.

    Args:
        live: The trainer's model.
        targets: Gives the requests, and records the teachers on them.
        weight: Multiplies the term.
        rows: How many prompts each optimizer step gets, over all processes.
    """

    def __init__(
        self,
        live: LiveModel,
        targets: CrossedTargets,
        weight: float,
        rows: int,
    ) -> None:
        args = live.trainer.args
        found = re.search("(ada)?lomo|layerwise", args.optim)
        if found:
            raise InputError(f"protect: {found[0]} accumulates no gradients. Use another `optim`.")
        if args.world_size > 1 and getattr(args, "ddp_static_graph", None):
            raise InputError(
                "protect: `ddp_static_graph` allows no second backward pass. Remove it."
            )
        self._live = live
        self._weight = weight
        self._rows = rows
        self._targets = targets
        self._fresh = FreshSamples(self._sample, rows)
        self._recorded: list[list[TeacherTargets]] = []
        self._losses: list[torch.Tensor] = []
        if not live.has_adapter_only:  # the base model will not be available once training starts
            steps = min(live.planned_steps, max(1, _MAX_RECORDED // rows))
            with live.progress.activity("protect: record the base model", steps) as advance:
                for step in range(steps):
                    self._recorded.append(self._fresh.of(step))
                    advance(1)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Check the model again, and discard the losses of any earlier `train` call."""
        self._live.begin()
        self._losses.clear()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Backpropagate the KL penalty on this rank's share of the step's general prompts."""
        step = state.global_step
        if self._recorded:
            targets = self._recorded[step % len(self._recorded)]
        else:
            targets = self._fresh.of(step)
        # In a context of its own, as autocast keeps using weights that it cast without gradients.
        with self._live.borrowed() as learner:
            targets = [*targets, *self._targets.record_later(learner, step)]
        rank_targets = targets[args.process_index :: args.world_size]
        batch_size = max(_MIN_BATCH_SIZE, args.train_batch_size)
        loss = torch.zeros((), device=args.device)
        with self._live.borrowed() as learner, _checkpointing(learner.language_model):
            for batch in batched(rank_targets, batch_size):
                loss += self._backward(learner, batch).to(loss)
        self._losses.append(loss)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Add the mean KL penalty since the last training log to `logs`, as `forgetting/anchor`."""
        if "loss" in logs and self._losses:
            mean = self._live.trainer.accelerator.reduce(torch.stack(self._losses).mean(), "mean")
            logs["forgetting/anchor"] = state.log_history[-1]["forgetting/anchor"] = mean.item()
            self._losses.clear()

    def _backward(self, learner: Learner, targets: Sequence[TeacherTargets]) -> torch.Tensor:
        """Backpropagate the weighted KL loss on one batch of targets, and return it detached."""
        accelerator = self._live.trainer.accelerator
        # DDP takes the mean over processes, and Accelerate divides by its own number of steps.
        share = self._weight * accelerator.num_processes / self._rows
        loss: torch.Tensor = share * distillation_losses(learner, self._targets.task, targets).sum()
        with torch.autocast(learner.model.device.type, enabled=False):
            accelerator.backward(loss * accelerator.gradient_accumulation_steps)
        return loss.detach()

    def _sample(self, first: int, count: int) -> list[TeacherTargets]:
        """Return the base model's teacher targets for `count` requests, from index `first`.

        The answers are sampled with a seed that depends on `first`, so a resumed run gets the same.
        """
        seed = stream_seed(self._live.trainer.args.seed, "protect", first)
        with self._live.borrowed(as_base=True) as base, seeded(seed, base.model.device):
            return self._targets.record_base(base, range(first, first + count))


@contextmanager
def _checkpointing(model: LanguageModel) -> Iterator[None]:
    """Put a model that uses gradient checkpointing into training mode, which that requires.

    Dropout and NEFTune's embedding noise stay off.
    """
    is_on = any(getattr(layer, "gradient_checkpointing", 0) for layer in model.network.modules())
    with model.training(dropout=False) if is_on else nullcontext():
        model.network.get_input_embeddings().eval()
        yield
