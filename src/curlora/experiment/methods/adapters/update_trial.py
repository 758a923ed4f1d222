"""Try a user's `LayerUpdate` on a few tokens, to find the usual mistakes before any training."""

from collections.abc import Collection

import torch

from curlora.errors import InputError
from curlora.experiment.methods.adapters.layer_update import UpdatedLayer, matrix_of
from curlora.model.learner import Adapter
from curlora.model.tensors import seeded

_TOKENS = [[5, 6, 7, 8], [9, 10, 11]]
_STEPS = 4  # a factor gets no gradient until those that it is multiplied by have left zero
_RATE = 1e-2
_ROUNDING = 1e-3


def try_update(adapter: Adapter, layers: Collection[UpdatedLayer], name: str) -> list[str]:
    """Train a new adapter for a few steps, and return notices of what is odd about it.

    Raises `InputError` if it has nothing to train, gets no gradient, or mixes tokens.

    Args:
        adapter: The adapter. Its weights are changed.
        layers: The layers that it is made of.
        name: The name of the user's class.
    """
    if not adapter.parameters():
        raise InputError(
            f"{name} has nothing to train. Keep its weights as `torch.nn.Parameter`s, each in an "
            "attribute or in a `torch.nn.ParameterList`."
        )
    notices = []
    with seeded(0, adapter.model.device):
        change = _change_of_features(adapter)
        if change > _ROUNDING:
            notices.append(
                f"{name} changes the model before training, and moves its features by "
                f"{change:.1%}. That will count as forgetting. Most updates start at zero."
            )
        reached = _train(adapter)
        with adapter.model.eval_mode():
            for layer in layers:
                _refuse_mixed_tokens(layer, name)
            is_linear = all(layer.linear_form() for layer in layers)
    if not reached:
        raise InputError(
            f"{name} gets no gradient, so it would learn nothing. Compute its output from its "
            "parameters, without `detach` or `no_grad`, and start at most one factor at zero."
        )
    unreached = sorted(set(map(_own_name, adapter.parameters())) - reached)
    if unreached:
        notices.append(f"{name} gets no gradient for {', '.join(unreached)}, in any layer.")
    if not is_linear:
        notices.append(
            f"{name} is not linear in its input, so it cannot be merged, and `export`, `predict` "
            "and `diff` cannot load it."
        )
    return notices


def _change_of_features(adapter: Adapter) -> float:
    """Return how far the adapter moves the model's features, as a share of their norm."""
    with adapter.model.eval_mode():
        adapted = adapter.model.features(_TOKENS).float()
        with adapter.disabled():
            base = adapter.model.features(_TOKENS).float()
    if not adapted.isfinite().all():
        raise InputError("its update is not finite before training. Look for a division by zero.")
    return float((adapted - base).norm() / base.norm())


def _train(adapter: Adapter) -> set[str]:
    """Take a few steps on a random loss, and return the names of weights that got a gradient."""
    weights = adapter.parameters()
    optimizer = torch.optim.Adam(weights.values(), lr=_RATE)
    reached = set()
    for _ in range(_STEPS):
        with adapter.model.training(dropout=False):
            features = adapter.model.features(_TOKENS).float()
            if features.requires_grad:
                features.backward(torch.randn_like(features))
        for name, weight in weights.items():
            if weight.grad is not None and weight.grad.any():
                reached.add(_own_name(name))
        optimizer.step()
        optimizer.zero_grad()
    return reached


def _own_name(path: str) -> str:
    """Return a parameter's name within its update, without the path of the layer."""
    return path.partition(".update.")[2]


def _refuse_mixed_tokens(layer: UpdatedLayer, name: str) -> None:
    """Raise `InputError` if an update's output for one token depends on the other tokens."""
    weight = matrix_of(layer.base_layer)
    x = torch.randn(2, 3, weight.shape[1], device=weight.device)
    others_changed = torch.randn_like(x)
    others_changed[1, 1] = x[1, 1]
    first, second = layer.update(x)[1, 1], layer.update(others_changed)[1, 1]
    if (first - second).norm() > _ROUNDING * first.norm():
        raise InputError(
            f"{name}'s output for a token depends on other tokens, or on chance. A batch's "
            "rows are packed together, so they would leak into each other. Work on the "
            "last dimension alone, and draw random numbers only if `self.training`."
        )
