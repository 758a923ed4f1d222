"""Log-probabilities of chosen tokens under a plain output layer, without holding all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

LOGITS_AT_ONCE = 1 << 23


def log_probs_by_slices(layer: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return each target token's log-probability, without holding all logits in memory.

    The logits are computed one slice of the vocabulary at a time, so the weight is read only once.

    Args:
        layer: The model's output layer.
        hidden: Final hidden states, of shape (tokens, width).
        targets: The token to score at each position, of shape (tokens,).
    Returns:
        Float32 tensor of shape (tokens,).
    """
    # Small enough to stay in the cache, and a power of two: a CPU multiplies aligned rows faster.
    slice_size = max(1, LOGITS_AT_ONCE // 4 >> (len(hidden) - 1).bit_length())
    log_sums = []
    target_logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for start in range(0, layer.out_features, slice_size):
        bias = None if layer.bias is None else layer.bias[start : start + slice_size]
        logits = linear(hidden, layer.weight[start : start + slice_size], bias).float()
        columns = (targets - start).clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, columns[:, None])[:, 0]
        target_logits = torch.where(columns + start == targets, picked, target_logits)
        log_sums.append(logits.logsumexp(1))
    return target_logits - torch.stack(log_sums).logsumexp(0)


class FrozenLogProbs(torch.autograd.Function):
    """Target tokens' log-probabilities under a frozen output layer, with a low-memory backward.

    Each hidden state's gradient, W[target] - softmax(logits) W, is computed in the forward pass. So
    the logits are neither kept for the backward pass nor computed again.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, targets: Tensor, layer: nn.Linear) -> Tensor:
        """Return the log-probabilities of `targets`, and save their gradients for `hidden`."""
        log_probs: Tensor = layer(hidden).float().log_softmax(1)
        target_log_probs = log_probs.gather(1, targets[:, None])
        logit_grads = log_probs.exp_().scatter_(1, targets[:, None], target_log_probs.expm1())
        context.save_for_backward(-(logit_grads.to(layer.weight.dtype) @ layer.weight))
        return target_log_probs[:, 0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """Return the hidden states' gradient: the saved gradients times the incoming gradient."""
        return gradients[0][:, None] * context.saved_tensors[0], None, None
