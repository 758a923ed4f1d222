"""Record a teacher model's predictions, and train another model towards them (distillation).

At each position, the teacher's top outputs are kept and all others are merged into one. So the
targets are small, and need no teacher in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curlora.data.examples import Example, Split, batched, spread
from curlora.model.generation import generate
from curlora.model.learner import Learner
from curlora.model.log_probs import LOGITS_AT_ONCE
from curlora.model.tensors import Tensors, map_with_oom_retry, require_finite
from curlora.progress import Advance, ignore
from curlora.tasks.base import Row, Task, longest_length
from curlora.tasks.label_words import LabelWordsTask
from curlora.tasks.prompted import PromptedTask

LONGEST_ANSWER = 96
"""The most tokens of a task's answer that the teacher generates and the learner trains on."""

TOP = 256
"""How many of the teacher's likeliest outputs are kept at each position."""
FIRST_TOKEN_SHARE = 0.3
"""An answer's first token decides its form, so it has this share of the loss as extra weight."""
_TOKENS_AT_ONCE = 4096
_MIN_PROBABILITY = 1e-6  # 1 minus a sum of float32 probabilities is only this exact


@dataclass(slots=True, eq=False)
class TeacherTargets(Row):
    """An encoded row, with a teacher's top predictions at each of the row's scored positions.

    Args:
        outputs: The indices of the likeliest tokens or classes, of shape (positions, top k).
        log_probs: The teacher's log-probabilities of those outputs, of the same shape.
    """

    outputs: Tensor = field(kw_only=True)
    log_probs: Tensor = field(kw_only=True)

    def after(self, question: list[int]) -> "TeacherTargets":
        """Return the same answer and predictions, as the targets for another prompt's tokens."""
        return replace(self, tokens=question + self.tokens[-self.answer :])


def record_teacher(
    teacher: Learner,
    task: Task,
    examples: Sequence[Example],
    *,
    temperature: float = 1.0,
    advance: Advance = ignore,
) -> list[TeacherTargets]:
    """Run a teacher on examples, and return its top predictions as distillation targets.

    The examples' labels are not used.

    Args:
        teacher: The model, with the task's head if the task has one.
        task: Encodes the examples. If the task has prompts, the teacher answers them greedily,
            and its predictions are recorded along those answers.
        examples: The inputs to record predictions for.
        temperature: Divides the logits.
        advance: Called with the number of examples that each batch finished.
    """
    targets: list[TeacherTargets] = []
    for batch in batched(examples, task.training.eval_batch_size):
        if isinstance(task, LabelWordsTask):
            chosen = zip(batch, task.predict(teacher, Split([*batch])).predictions, strict=True)
            rows = task.encode([replace(example, label=option) for example, option in chosen])
        elif isinstance(task, PromptedTask):
            questions = [Row(task.question(example)) for example in batch]
            limit = task.prompts.new_tokens
            if not task.data.thinks:  # or the answer after the reasoning would never be reached
                limit = min(limit, LONGEST_ANSWER)
            rows = answered_rows(teacher, task, questions, limit)
        else:
            rows = [*spread(task.encode(batch), len(batch))]  # a long text has many windows
        targets += record_rows(teacher, task, rows, temperature)
        advance(len(batch))
    return targets


def answered_rows(
    teacher: Learner,
    task: PromptedTask,
    starts: Sequence[Row],
    limit: int,
    is_sampled: bool = False,
) -> list[Row]:
    """Have a teacher answer encoded prompts, and return rows of prompt plus answer.

    Args:
        teacher: The model that answers.
        task: Says which tokens end an answer.
        starts: The prompts. A row's last `answer` tokens are the start of its answer.
        limit: The most tokens in an answer, with that start.
        is_sampled: Sample, using torch's global random state. By default the answers are greedy.
    """
    model = teacher.language_model
    ends: Any = task.prompts.dialogue.end_tokens
    write = partial(generate, model, max_new_tokens=limit, end_tokens=ends, is_sampled=is_sampled)
    written = map_with_oom_retry(write, [row.tokens for row in starts])
    rows = []
    for start, tokens in zip(starts, written, strict=True):
        # Where an answer ended, the choice to end it counts too. A row's last token is never read.
        rest = [*tokens, model.pad_token][: limit - start.answer]
        rows.append(Row(start.tokens + rest, answer=start.answer + len(rest)))
    return rows


def record_rows(
    teacher: Learner, task: Task, rows: Sequence[Row], temperature: float = 1.0
) -> list[TeacherTargets]:
    """Run a teacher on encoded rows, and return each row with its top predictions.

    Args:
        teacher: The model, with the task's head if the task has one.
        task: The task that encoded the rows.
        rows: The rows, with their answers.
        temperature: Divides the logits.
    """
    record = partial(_record_batch, teacher, task, temperature)
    batches = batched(rows, max(1, _TOKENS_AT_ONCE // longest_length(rows)))
    return [targets for batch in batches for targets in map_with_oom_retry(record, batch)]


def distillation_losses(
    learner: Learner,
    task: Task,
    targets: Sequence[Any],
    hidden: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """Return the distillation loss of each row of teacher targets, with shape (rows,).

    The loss is the mean of KL(teacher || learner) over the row's positions. In a prompted task, the
    answer's first token gets extra weight.

    Args:
        learner: The model that is trained.
        task: The task that the targets were recorded with.
        targets: The teacher targets, from `record_teacher`.
        hidden: The hidden states that `task.read` returned for the targets, if already computed.
        temperature: The temperature that the targets were recorded at.
    """
    losses = []
    for kl in divergences(learner, task, targets, hidden, temperature):
        first = kl[0] if isinstance(task, PromptedTask) else kl.mean()
        losses.append(FIRST_TOKEN_SHARE * first + (1 - FIRST_TOKEN_SHARE) * kl.mean())
    return torch.stack(losses)


def divergences(
    learner: Learner,
    task: Task,
    targets: Sequence[TeacherTargets],
    hidden: Tensor | None = None,
    temperature: float = 1.0,
) -> Sequence[Tensor]:
    """Return KL(teacher || learner) at each position, as one tensor per row of teacher targets.

    The KL divergence is over the teacher's top outputs, plus one bucket for all other outputs.

    Args:
        learner: The model to compare with the teacher.
        task: The task that the targets were recorded with.
        targets: The teacher targets, from `record_teacher`.
        hidden: The hidden states that `task.read` returned for the targets, if already computed.
        temperature: The temperature that the targets were recorded at.
    """
    if hidden is None:
        with learner.model.sharing_prefixes():
            logits = task.logits(learner, task.read(learner, targets))
    else:
        logits = task.logits(learner, hidden)
    logits = logits.float() / temperature
    outputs = torch.cat([row.outputs for row in targets]).to(logits.device)
    teacher_top = torch.cat([row.log_probs for row in targets]).to(logits.device)
    learner_top = logits.gather(1, outputs.long()) - logits.logsumexp(1, keepdim=True)
    teacher_log_probs = _with_remainder(teacher_top)
    learner_log_probs = _with_remainder(learner_top)
    kl = (teacher_log_probs.exp() * (teacher_log_probs - learner_log_probs)).sum(1)
    by_row: Sequence[Tensor] = kl.split([len(row.outputs) for row in targets])
    return by_row


def as_tensors(targets: Sequence[TeacherTargets]) -> Tensors:
    """Concatenate teacher targets into named tensors for saving. `from_tensors` reverses this."""
    return {
        "tokens": torch.tensor([token for row in targets for token in row.tokens]),
        "sizes": torch.tensor([[len(row.tokens), row.answer] for row in targets]),
        "outputs": torch.cat([row.outputs for row in targets]),
        "log_probs": torch.cat([row.log_probs for row in targets]),
    }


def from_tensors(saved: Tensors) -> list[TeacherTargets]:
    """Rebuild the list of teacher targets from the tensors that `as_tensors` returned."""
    lengths, answers = saved["sizes"].T.tolist()
    positions = [max(1, answer) for answer in answers]
    columns = (saved[key].split(positions) for key in ("outputs", "log_probs"))
    rows = zip(saved["tokens"].split(lengths), answers, *columns, strict=True)
    return [
        TeacherTargets(tokens.tolist(), answer=answer, outputs=outputs, log_probs=log_probs)
        for tokens, answer, outputs, log_probs in rows
    ]


def _with_remainder(log_probs: Tensor) -> Tensor:
    """Append a column to top-k log-probabilities, for all remaining outputs together."""
    remainder = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_MIN_PROBABILITY)
    return torch.cat([log_probs, remainder.log()], 1)


def _record_batch(
    teacher: Learner, task: Task, temperature: float, rows: Sequence[Row]
) -> list[TeacherTargets]:
    """Run the teacher on encoded rows, and return each row with its top-k log-probabilities."""
    with teacher.model.eval_mode():
        parts = task.read(teacher, rows).split(max(1, LOGITS_AT_ONCE // teacher.model.vocabulary))
        values, indices = [], []
        for part in parts:
            all_log_probs = (task.logits(teacher, part).float() / temperature).log_softmax(1)
            top = all_log_probs.topk(min(TOP, all_log_probs.shape[1]))
            values.append(top.values)
            indices.append(top.indices)
    positions = [max(1, row.answer) for row in rows]
    log_probs = require_finite(torch.cat(values).cpu(), "the teacher's outputs").split(positions)
    outputs = torch.cat(indices).int().cpu().split(positions)
    return [
        TeacherTargets(row.tokens, answer=row.answer, outputs=row_outputs, log_probs=row_log_probs)
        for row, row_outputs, row_log_probs in zip(rows, outputs, log_probs, strict=True)
    ]
