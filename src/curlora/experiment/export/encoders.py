"""Write an encoder with its head, as Transformers' own classifier."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from curlora.errors import InputError
from curlora.experiment.export.weights import AdapterHead, merged, write_adapter
from curlora.model.averaging import add_averaging_layer
from curlora.model.encoder import Encoder, put_module
from curlora.model.head import Head
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors
from curlora.store.manifest import ModelInfo


def write_encoder(
    learner: Learner, head: Head | None, base: ModelInfo, form: str, folder: Path
) -> None:
    """Save a fine-tuned encoder as a classifier, either merged or as a PEFT adapter.

    Args:
        learner: The encoder with its adapter.
        head: The classification head. If None, the merged encoder is saved alone.
        base: The base model, which an adapter's config names.
        form: `peft`, `lora` or `merged`. Mean pooling, or no head, needs `merged`.
        folder: Where to write.
    """
    model = learner.model
    assert isinstance(model, Encoder)
    if form != "merged" and (not head or model.normalises_mean):
        what = "mean pooling" if head else "an encoder without its head"
        raise InputError(f"{what} cannot be written as an adapter. Use --format merged.")
    if head and form != "merged":
        adapter_head = AdapterHead([*model.taken_out], _head_weights(model, head))
        write_adapter(learner, adapter_head, base, folder, as_lora=form == "lora")
        return
    network = merged_encoder(learner)
    if not head:
        network.base_model.save_pretrained(folder)
        return
    put_module(network, model.family.output, _output_layer(head))
    config = network.config
    config.id2label = dict(enumerate(head.classes))
    config.label2id = {name: index for index, name in enumerate(head.classes)}
    config.problem_type = "single_label_classification"
    if model.normalises_mean:
        add_averaging_layer(network, model.family)
    elif hasattr(config, "classifier_pooling"):
        config.classifier_pooling = model.pooling
    network.save_pretrained(folder)


def merged_encoder(learner: Learner) -> Any:
    """Merge a learner's adapter into its encoder, and return the network.

    The classifier layers that were taken out when the encoder was loaded are put back.
    """
    network = merged(learner)
    model = learner.model
    assert isinstance(model, Encoder)
    for path, module in model.taken_out.items():
        put_module(network, path, module)
    return network


def _output_layer(head: Head) -> nn.Linear:
    """Return a head as an `nn.Linear`, with a zero bias if the head has none."""
    layer = nn.Linear(head.weight.shape[1], len(head.classes))
    layer.weight = head.weight
    layer.bias = nn.Parameter(torch.zeros(len(head.classes)) if head.bias is None else head.bias)
    return layer


def _head_weights(model: Encoder, head: Head) -> Tensors:
    """Return the weights of all layers after the encoder, by their names in the classifier."""
    modules = model.taken_out | {model.family.output: _output_layer(head)}
    return {f"{path}.{k}": v for path, m in modules.items() for k, v in m.state_dict().items()}
