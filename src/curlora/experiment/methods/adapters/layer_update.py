"""`curlora.LayerUpdate`, and the adapter that puts a user's update on each target layer."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curlora.checkpoints.peft_adapter import dense_weight
from curlora.config.methods import UsersUpdate
from curlora.config.user_code.classes import require_accepted
from curlora.data.examples import batched
from curlora.errors import InputError
from curlora.experiment.methods.adapters.linear_form import LinearForm, linear_form, lora_of
from curlora.experiment.methods.adapters.targets import linear_targets, with_default
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
from curlora.model.learner import Adapter
from curlora.model.tensors import Tensors, add_prefix, seeded, strip_prefix

_SAMPLED_TOKENS = 4
_ROWS_AT_ONCE = 4


class LayerUpdate(nn.Module):
    """Base class of your own adapter: what is added to the output of one frozen linear layer.

    One is made for each target layer, as `YourClass(weight, **settings)`. `weight` is a float32
    copy of the layer's matrix, of shape (outputs, inputs), and the settings are the method's. Its
    parameters are trained, and they and its buffers are saved.
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        """Compute what is added to the layer's output. Each token must be treated by itself.

        Args:
            x: The layer's input in float32, of shape (..., inputs).
        Returns:
            Tensor of shape (..., outputs).
        """
        raise InputError(f"{type(self).__name__} has no `forward`. Define `forward(self, x)`.")


class UpdatedLayer(nn.Module):
    """A frozen linear layer with a user's update beside it."""

    def __init__(self, base_layer: nn.Module, update: LayerUpdate) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.update = update
        self.is_enabled = True
        self.samples: list[Tensor] = []
        """Some inputs that the update had on real rows, each of shape (1, tokens, inputs)."""

    @property
    def weight(self) -> Any:
        """The frozen weight, whose dtype some models read."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        """Return the frozen layer's output plus the update's."""
        output: Tensor = self.base_layer(x)
        if not self.is_enabled:
            return output
        added = self.update(x.float())
        if not (isinstance(added, Tensor) and added.shape == output.shape):
            found = tuple(added.shape) if isinstance(added, Tensor) else type(added).__name__
            raise InputError(
                f"{type(self.update).__name__}.forward returned {found} for an input of shape "
                f"{tuple(x.shape)}. Return a tensor of shape {tuple(output.shape)}."
            )
        return (output + added).to(output.dtype)


class LayerUpdates(Adapter):
    """The adapter that is made of a user's `LayerUpdate` on each target layer.

    Its options are `target_modules`, the user's `class`, and the method's `update`.
    """

    saved_under = "update"

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        super().__init__(model, options, seed)
        network = model.network
        user_class, settings = options["class"], options["update"]
        _require_settings_fit(user_class, settings)
        targets = linear_targets(with_default(options["target_modules"], network), network)
        if network.get_output_embeddings() in targets.values():
            raise InputError("`target_modules`: your own adapter cannot go on the output layer.")
        self.layers: dict[str, UpdatedLayer] = {}
        for path, layer in targets.items():
            # A copy, so that an update which trains or changes it cannot change the base model.
            weight = matrix_of(layer).clone(memory_format=torch.contiguous_format)
            with seeded(stream_seed(seed, "adapter", path), weight.device):
                update = user_class(weight, **settings.arguments).to(weight.device)
            self.layers[path] = UpdatedLayer(layer, update).eval()
        for path, updated in self.layers.items():
            network.set_submodule(path, updated)

    def state(self) -> Tensors:
        """Return each update's parameters and buffers, keyed "LAYER/NAME"."""
        state: Tensors = {}
        for path, layer in self.layers.items():
            state |= add_prefix(path, layer.update.state_dict())
        return state

    def load(self, state: Tensors) -> None:
        """Restore every update from the tensors that `state` returned."""
        for path, layer in self.layers.items():
            layer.update.load_state_dict(strip_prefix(path, state))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Leave the updates out inside the context."""
        before = {layer: layer.is_enabled for layer in self.layers.values()}
        for layer in before:
            layer.is_enabled = False
        try:
            yield
        finally:
            for layer, was_enabled in before.items():
                layer.is_enabled = was_enabled

    def sample_inputs(self, rows: Sequence[list[int]]) -> None:
        """Run some rows, and keep the inputs for which each update adds the most and the least."""

        def keep(
            layer: UpdatedLayer, _: nn.Module, arguments: tuple[Tensor], added: Tensor
        ) -> None:
            order = added.flatten(0, -2).norm(dim=1).argsort()
            extremes = torch.cat([order[:_SAMPLED_TOKENS], order[-_SAMPLED_TOKENS:]])
            layer.samples.append(arguments[0].flatten(0, -2)[extremes][None])

        with ExitStack() as hooks, self.model.eval_mode():
            for layer in self.layers.values():
                layer.samples.clear()
                hooks.enter_context(layer.update.register_forward_hook(partial(keep, layer)))
            for batch in batched(rows, _ROWS_AT_ONCE):
                self.model.features(batch)

    def as_lora(self) -> tuple[dict[str, Any], Tensors] | None:
        """Return the config and weights of an equal LoRA, or None if an update is not linear."""
        factors = {}
        for path, layer in self.layers.items():
            form = self.linear_form(layer)
            if form is None:
                return None
            factors[path] = form.factorised()
        is_conv = any(isinstance(layer.base_layer, Conv1D) for layer in self.layers.values())
        return lora_of(factors, is_conv)

    def update_size(self) -> float | None:
        """Return |delta W| / |W| over the adapted layers, or None if an update is not linear."""
        update = weight = 0.0
        for layer in self.layers.values():
            form = self.linear_form(layer)
            if form is None:
                return None
            update += form.matrix.square().sum().item()
            weight += matrix_of(layer.base_layer).square().sum().item()
        return math.sqrt(update / weight) if weight else None

    def linear_form(self, layer: UpdatedLayer) -> LinearForm | None:
        """Return a layer's update as a matrix and a bias, or None if it is not linear."""
        with self.model.eval_mode():
            return linear_form(layer.update, matrix_of(layer.base_layer), layer.samples)

    def remove(self) -> None:
        """Put the frozen layers back as they were."""
        for path, layer in self.layers.items():
            self.model.network.set_submodule(path, layer.base_layer)


def matrix_of(layer: nn.Module) -> Tensor:
    """Return a linear layer's weight in float32, with the shape (outputs, inputs)."""
    weight = dense_weight(layer).detach().float()
    return weight.T if isinstance(layer, Conv1D) else weight


def _require_settings_fit(user_class: type, settings: UsersUpdate) -> None:
    """Raise `InputError` unless the class takes the method's settings, and gets all it names."""
    for name in inspect.signature(user_class).parameters:
        if name in settings.withheld:
            raise InputError(
                f"`{name}` is a setting of curlora's own, so it does not reach "
                f"{user_class.__name__}. Give that argument of the constructor another name."
            )
    require_accepted(user_class, settings.arguments, "weight")
