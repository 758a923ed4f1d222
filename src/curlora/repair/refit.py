"""Refit a LoRA's input projections in closed form, so that it acts on its task and nowhere else.

A LoRA adds B A x to a layer's output. If A x is unchanged on the task's tokens and 0 on all others,
the model is the fine-tune on the first and the base on the second. Ridge regression finds the A
that is nearest to this, in one forward pass, and leaves the training far less to do.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from curlora.model.language_model import LanguageModel
from curlora.model.packing import pack
from curlora.tasks.base import Row

_TOKENS = 8192  # of the task's rows, and as many of the general ones
_PADDED_TOKENS = 2 * _TOKENS  # likewise, with the padding, for a model that cannot pack rows
_GENERAL_WEIGHT = 6
_PROMPT_WEIGHT = 0.2  # of a token in a prompt, against one that predicts the answer
_RIDGE = 0.01  # times the inputs' median variance


def refit(model: LanguageModel, task: Sequence[Row], general: Sequence[Row], scale: float) -> None:
    """Refit the A of each LoRA layer in place, from the first layer to the last.

    Each layer is fitted to the inputs that the refitted layers before it give. Other kinds of
    adapter, and layers that do not see every token, such as experts, stay as they are.

    Args:
        model: The fine-tune, with its update multiplied by `scale`.
        task: Rows on which the update is to have its full size again.
        general: Rows on which it is to vanish.
        scale: What the update has been multiplied by.
    """
    layers = [each for each in model.network.modules() if isinstance(each, LoraLayer)]
    task, general = _first_rows(task), _first_rows(general)
    if not (layers and task and general):
        return
    if not model.packs:
        most = max(1, _PADDED_TOKENS // max(len(row.tokens) for row in (*task, *general)))
        task, general = task[:most], general[:most]
    arguments, places = _one_batch(model, [row.tokens for row in (*task, *general)])
    count = arguments["input_ids"].numel()
    on_task = _token_weights(task, places[: len(task)], count)
    on_general = _GENERAL_WEIGHT * _token_weights(general, places[len(task) :], count)
    solver = _Solver(on_task, on_general, scale)
    with model.eval_mode(), ExitStack() as hooks:
        for layer in layers:
            assert isinstance(layer, nn.Module)
            hooks.enter_context(layer.register_forward_pre_hook(solver.refit_layer))
        model.states(arguments)


class _Solver:
    """Solves one weighted ridge regression for each layer, as the forward pass reaches it.

    Args:
        on_task: Each token's weight in the task's term.
        on_general: Each token's weight in the general term.
        scale: What the update has been multiplied by.
    """

    def __init__(self, on_task: Tensor, on_general: Tensor, scale: float) -> None:
        self._on_task = on_task[:, None]
        self._on_both = (on_task + on_general)[:, None]
        self._scale = scale
        self._last_inputs: Tensor | None = None

    def refit_layer(self, layer: Any, arguments: tuple[Tensor, ...]) -> None:
        """Replace the layer's A, given the inputs that it is about to get."""
        given = arguments[0]
        if not layer.lora_A or given.numel() != len(self._on_task) * layer.in_features:
            return
        with torch.autocast(given.device.type, enabled=False):
            inputs = given.reshape(-1, layer.in_features).float()
            if given is not self._last_inputs:  # the query, key and value layers share theirs
                self._last_inputs = given
                covariance = inputs.T @ (self._on_both.to(inputs) * inputs)
                self._ridge = _RIDGE * covariance.diagonal().median()
                covariance.diagonal().add_(self._ridge)
                self._factor, self._has_failed = torch.linalg.cholesky_ex(covariance)
            if self._has_failed:  # rounding outweighs the ridge, so training does this layer alone
                return
            for projection in layer.lora_A.values():
                old = projection.weight.float().T
                wanted = self._on_task.to(inputs) * (inputs @ old) / self._scale
                new = torch.cholesky_solve(inputs.T @ wanted + self._ridge * old, self._factor)
                projection.weight.copy_(new.T)


def _first_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the first rows that have at most `_TOKENS` tokens together, and at least one."""
    ends = torch.tensor([len(row.tokens) for row in rows]).cumsum(0)
    return list(rows[: max(1, int((ends <= _TOKENS).sum()))])


def _one_batch(
    model: LanguageModel, rows: list[list[int]]
) -> tuple[dict[str, Any], Sequence[Tensor]]:
    """Return the network's arguments for all the rows, and where each row's tokens are in them."""
    lengths = list(map(len, rows))
    if model.packs:
        arguments, places = pack(rows, lengths, model.device, share=True)
        return arguments, places.cpu().split(lengths)
    width = max(lengths)
    padded_places = [n * width + torch.arange(length) for n, length in enumerate(lengths)]
    return model.padded(rows, width, "right"), padded_places


def _token_weights(rows: Sequence[Row], places: Sequence[Tensor], count: int) -> Tensor:
    """Return a weight for each of a batch's `count` tokens. They sum to 1 over these rows."""
    weights = torch.zeros(count)
    for row, place in zip(rows, places, strict=True):
        weights[place] = _PROMPT_WEIGHT
        weights[place[-row.answer - 1 :]] = 1
    return weights / weights.sum()
