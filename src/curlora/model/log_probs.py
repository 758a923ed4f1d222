"""Log-probabilities of chosen tokens under a plain output layer, without holding all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

LOGITS_AT_ONCE = 1 << 23


def log_probs_by_slices(layer: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    """Compute log-probabilities a slice of the vocabulary at a time, reading the weight once."""
    # Small enough to stay in the cache, and a power of two: a CPU multiplies aligned rows faster.
    size = max(1, LOGITS_AT_ONCE // 4 >> (len(hidden) - 1).bit_length())
    totals, chosen = [], hidden.new_zeros(len(hidden), dtype=torch.float32)
    for start in range(0, layer.out_features, size):
        bias = None if layer.bias is None else layer.bias[start : start + size]
        logits = linear(hidden, layer.weight[start : start + size], bias).float()
        columns = (targets - start).clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, columns[:, None])[:, 0]
        chosen = torch.where(columns + start == targets, picked, chosen)
        totals.append(logits.logsumexp(1))
    return chosen - torch.stack(totals).logsumexp(0)


class FrozenLogProbs(torch.autograd.Function):
    """Log-probabilities with a gradient for the hidden states, under a layer that does not train.

    Each token's gradient, W[target] - softmax(logits) W, is formed at once. So the logits are
    neither kept for the backward pass nor computed again in it.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, targets: Tensor, layer: nn.Linear) -> Tensor:
        log_probs: Tensor = layer(hidden).float().log_softmax(1)
        chosen = log_probs.gather(1, targets[:, None])
        slopes = log_probs.exp_().scatter_(1, targets[:, None], chosen.expm1())
        context.save_for_backward(-(slopes.to(layer.weight.dtype) @ layer.weight))
        return chosen[:, 0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0][:, None] * context.saved_tensors[0], None, None
