"""`curlora.LayerUpdate`, and the layer that adds it to a frozen layer's output."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curlora.checkpoints.peft_adapter import dense_weight
from curlora.errors import InputError
from curlora.experiment.methods.adapters.linear_form import LinearForm, linear_form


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

    def linear_form(self, seen: Sequence[Tensor] = ()) -> LinearForm | None:
        """Return the update as a matrix and a bias, or None if it is not linear.

        Args:
            seen: Inputs that the update had on real rows, each of shape (1, tokens, inputs).
        """
        return linear_form(self.update, matrix_of(self.base_layer), seen)


def matrix_of(layer: nn.Module) -> Tensor:
    """Return a linear layer's weight in float32, with the shape (outputs, inputs)."""
    weight = dense_weight(layer).detach().float()
    return weight.T if isinstance(layer, Conv1D) else weight
