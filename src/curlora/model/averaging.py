"""Give mean pooling to a classifier that reads only the first token, by one more layer."""

import re
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from curlora.data.encoders import AVERAGING_KEY, Family

# The layer adds 100,000 times the mean to each state, in factors that float16 can hold.
_SHRINK, _VALUE, _OUTPUT = 2**-10, 1e3, 1e2


@torch.no_grad()
def add_averaging_layer(network: Any, family: Family) -> None:
    """Append a layer after which every state is the normalised mean of the states before it."""
    layers = network.base_model.get_submodule(family.layers)
    layer = deepcopy(layers[-1])
    for name, weight in layer.named_parameters():
        # With zero queries and keys, attention is the same for every token.
        weight.fill_(bool(re.search(r"(?i)norm\.weight", name)))
        if re.search(r"(value|v_lin|value_proj)\.weight", name):
            weight.fill_diagonal_(_VALUE)
        if re.search(r"(attention\.output\.dense|out_lin)\.weight", name):
            weight.fill_diagonal_(_OUTPUT)
    for weight in _last_norm(layers):
        weight.mul_(_SHRINK)
    layers.append(layer)
    network.config.num_hidden_layers += 1
    setattr(network.config, AVERAGING_KEY, True)


@torch.no_grad()
def remove_averaging_layer(network: Any, family: Family) -> None:
    """Undo `add_averaging_layer`, if that was done. Training would upset the layer's scales."""
    if vars(network.config).pop(AVERAGING_KEY, False):
        layers = network.base_model.get_submodule(family.layers)
        del layers[-1]
        network.config.num_hidden_layers -= 1
        for weight in _last_norm(layers):
            weight.div_(_SHRINK)


def _last_norm(layers: Any) -> list[Tensor]:
    return [*[m for m in layers[-1].modules() if isinstance(m, nn.LayerNorm)][-1].parameters()]
