"""Drift: how far a model's next-token distribution has moved from its base's."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor
from torch.nn.functional import kl_div

from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner


def drift(
    learner: Learner,
    sequences: Sequence[list[int]],
    last: Sequence[int],
    base: LanguageModel | None = None,
) -> Tensor:
    """Return KL(base || learner) of the next token, over the whole vocabulary, in nats.

    Gradients reach the learner and not the base, so this also serves as a loss.

    Args:
        learner: The fine-tuned model.
        sequences: Unpadded token ids.
        last: How many trailing positions to measure in each sequence.
        base: The model to compare with. By default the learner with its adapter disabled.
    Returns:
        Tensor of shape (sum(last),).
    """
    model, reference = learner.model, base or learner.model
    with reference.eval_mode(), nullcontext() if base else learner.adapter.disabled():
        target = reference.logits(reference.hidden(sequences, last))
    logits = model.logits(model.hidden(sequences, last))
    return kl_divergence(target.to(logits.device), logits)


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(target || model) for each row of two (rows, outputs) tensors of logits."""
    target = target_logits.log_softmax(-1)
    return kl_div(logits.log_softmax(-1), target, reduction="none", log_target=True).sum(-1)
