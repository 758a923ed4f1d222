from torch import Tensor
from torch.nn.functional import kl_div


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(target || model) for each row of logits."""
    target = target_logits.log_softmax(-1)
    return kl_div(logits.log_softmax(-1), target, reduction="none", log_target=True).sum(-1)
