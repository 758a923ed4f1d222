"""Train a fine-tune by distillation, and estimate how far from repaired a model is."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from curlora.checkpoints.finding import Checkpoint
from curlora.checkpoints.snapshots import Snapshot
from curlora.data.examples import batched
from curlora.model.backbone import Dropout
from curlora.model.learner import Learner
from curlora.model.tensors import add_prefix, copied, retry_on_oom, strip_prefix
from curlora.progress import Progress
from curlora.repair.refit import refit
from curlora.repair.rounds import TASK_ROWS, TRIAL, Rounds, read_snapshot
from curlora.repair.scaled import UPDATE
from curlora.repair.two_teachers import DistillationTask, TwoTeachers
from curlora.tasks.base import Task
from curlora.training.loop import train_with_checkpoints
from curlora.training.teacher_targets import (
    TeacherTargets,
    divergences,
)

START_SCALE = 0.7
RATES = (0.12, 0.06, 0.03)
"""Each round's learning rate, as a share of the root mean square of the update's factors."""
_CHECKPOINT_SECONDS = 30


class Trial(NamedTuple):
    """A model's mean KL divergence from its teachers, on rows that no round trains on.

    Args:
        damage: From the base model, on the kind of request where it is largest.
        task_loss: From the task's teacher, on the task where it is largest.
    """

    damage: float
    task_loss: float


def try_model(rounds: Rounds, model: Checkpoint) -> Trial:
    """Estimate a model's damage, and what it has lost of its tasks."""
    general = rounds.general_targets(TRIAL)
    by_task = [rounds.task_targets(index, TRIAL) for index in range(len(rounds.tasks))]
    with rounds.models.open(model) as learner, learner.model.eval_mode():
        by_kind = defaultdict(list)
        on_general = _mean_divergences(learner, rounds.general_task, general)
        for kind, kl in zip(rounds.trial_kinds(), on_general, strict=True):
            by_kind[kind].append(kl)
        on_tasks = map(partial(_mean_divergences, learner), rounds.tasks, by_task)
        return Trial(max(map(fmean, by_kind.values())), max(map(fmean, on_tasks)))


@contextmanager
def distill(rounds: Rounds, start: Checkpoint, round_index: int) -> Iterator[Learner]:
    """Train a model for one round of distillation, and yield it.

    The targets come from each task's teacher on that task's prompts, and from the base model on
    crossed prompts. Before the first round, the update is scaled down and refitted.

    Args:
        rounds: Gives the rows and their targets.
        start: The fine-tune, or the result of the round before.
        round_index: The round, from 0. Each round takes the next slice of the prompts.
    """
    general = rounds.general_targets(round_index)
    by_task = [rounds.task_targets(index, round_index) for index in range(len(rounds.tasks))]
    scale = 1 if round_index else START_SCALE
    with rounds.models.open(start, scale, trains=True) as learner:
        for head in learner.heads.values():
            head.requires_grad_()
        overrides = {
            "epochs": 1,
            "batch_size": TASK_ROWS,
            "shuffle": False,
            "dropout": False,
            "schedule": "linear",
            "warmup_steps": 2,
            "schedule_steps": None,
            # In proportion to the update, which suits any rank, alpha and kind of adapter.
            "learning_rate": RATES[round_index] * _update_size(learner) / scale,
        }
        tasks = [
            DistillationTask(
                task,
                rounds.with_later_turns(index, round_index, by_task[index]),
                task.training.model_copy(update=overrides),
            )
            for index, task in enumerate(rounds.tasks)
        ]
        with Dropout(learner.model.network).off():
            if round_index == 0:
                in_turn = chain.from_iterable(zip_longest(*(task.rows for task in tasks)))
                with rounds.progress.activity("refit", 1):
                    refit(learner.language_model, list(filter(None, in_turn)), general, scale)
            trainer = TwoTeachers(learner, tasks, rounds.general_task, general)
            checkpoint = rounds.work / f"training-{round_index}.safetensors"
            _train(trainer, checkpoint, rounds.progress)
        yield learner


def _train(trainer: TwoTeachers, file: Path, progress: Progress) -> None:
    """Run a trainer to its end, checkpointing to `file` and resuming from it if it exists."""
    learner = trainer.learner
    checkpoint = read_snapshot(file)
    if checkpoint:
        for name, weight in learner.trainable().items():
            weight.data.copy_(checkpoint.tensors[f"weights/{name}"])
        trainer.load(strip_prefix("trainer", checkpoint.tensors))
        trainer.log = checkpoint.notes["log"]

    def save() -> None:
        state = add_prefix("weights", {**learner.trainable()})
        state |= add_prefix("trainer", trainer.state())
        Snapshot(copied(state), {"log": trainer.log}).write(file)

    with progress.activity("train", trainer.steps, len(trainer.log)) as advance:
        train_with_checkpoints(trainer, advance, save, _CHECKPOINT_SECONDS)


def _mean_divergences(learner: Learner, task: Task, targets: list[TeacherTargets]) -> list[float]:
    """Return each row's mean KL divergence from its teacher."""
    measure = partial(divergences, learner, task)
    parts = (part for batch in batched(targets, 32) for part in retry_on_oom(measure, batch))
    return [kl.mean().item() for part in parts for kl in part]


def _update_size(learner: Learner) -> float:
    """Return the root mean square of the adapter's zero-initialised factors, such as LoRA's B."""
    factors = [p.detach() for n, p in learner.adapter.parameters().items() if UPDATE.search(n)]
    squares = sum(p.float().square().sum().item() for p in factors)
    return float((squares / sum(p.numel() for p in factors)) ** 0.5)
