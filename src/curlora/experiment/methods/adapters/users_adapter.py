"""The adapter that puts a user's `LayerUpdate` on each target layer."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curlora.config.methods import UsersUpdate
from curlora.config.user_code.classes import require_accepted
from curlora.data.examples import batched
from curlora.errors import InputError
from curlora.experiment.methods.adapters.layer_update import UpdatedLayer, matrix_of
from curlora.experiment.methods.adapters.linear_form import lora_of
from curlora.experiment.methods.adapters.targets import linear_targets, with_default
from curlora.experiment.methods.adapters.update_trial import try_update
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
from curlora.model.learner import Adapter, UpdateSummary
from curlora.model.tensors import Tensors, add_prefix, seeded, strip_prefix

_SAMPLED_TOKENS = 4
_ROWS_AT_ONCE = 4


class UsersAdapter(Adapter):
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

    def try_out(self) -> list[str]:
        """Train for a few steps, to find the usual mistakes in the user's class."""
        return try_update(self, self.layers.values(), self.options["class"].__name__)

    def summarise(self, rows: Iterable[list[int]]) -> UpdateSummary:
        """Return the update's size and the LoRA that equals it, or neither if it is not linear."""
        factors = {}
        update = weight = 0.0
        with self.model.eval_mode():
            seen = self._sample_inputs(list(rows))
            for path, layer in self.layers.items():
                form = layer.linear_form(seen[path])
                if form is None:
                    return UpdateSummary(size=None)
                factors[path] = form.factorised()
                update += form.matrix.square().sum().item()
                weight += matrix_of(layer.base_layer).square().sum().item()
        is_conv = any(isinstance(layer.base_layer, Conv1D) for layer in self.layers.values())
        size = math.sqrt(update / weight) if weight else None
        return UpdateSummary(size, lora_of(factors, is_conv))

    def _sample_inputs(self, rows: Sequence[list[int]]) -> dict[str, list[Tensor]]:
        """Run some rows, and return the inputs to which each update adds most and least."""
        seen: dict[str, list[Tensor]] = {path: [] for path in self.layers}

        def keep(path: str, _: nn.Module, arguments: tuple[Tensor], added: Tensor) -> None:
            order = added.flatten(0, -2).norm(dim=1).argsort()
            extremes = torch.cat([order[:_SAMPLED_TOKENS], order[-_SAMPLED_TOKENS:]])
            seen[path].append(arguments[0].flatten(0, -2)[extremes][None])

        with ExitStack() as hooks:
            for path, layer in self.layers.items():
                hooks.enter_context(layer.update.register_forward_hook(partial(keep, path)))
            for batch in batched(rows, _ROWS_AT_ONCE):
                self.model.features(batch)
        return seen

    def remove(self) -> None:
        """Put the frozen layers back as they were."""
        for path, layer in self.layers.items():
            self.model.network.set_submodule(path, layer.base_layer)


def _require_settings_fit(user_class: type, settings: UsersUpdate) -> None:
    """Raise `InputError` unless the class takes the method's settings, and gets all it names."""
    for name in inspect.signature(user_class).parameters:
        if name in settings.withheld:
            raise InputError(
                f"`{name}` is a setting of curlora's own, so it does not reach "
                f"{user_class.__name__}. Give that argument of the constructor another name."
            )
    require_accepted(user_class, settings.arguments, "weight")
