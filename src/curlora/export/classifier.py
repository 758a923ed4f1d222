"""A head as the layer that Transformers' own classifiers have."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from curlora.engine.heads import Head
from curlora.errors import InputError


def empty_classifier(network: PreTrainedModel, head: Head) -> tuple[Any, str]:
    """The stock classifier for this model, without weights, and the name of its head."""
    if head.bias is not None:
        raise InputError(
            "this head has a bias, and Transformers' classifiers have none, so they would predict "
            "differently. Use `curlora predict`, or export with --no-head."
        )
    config = deepcopy(network.config)
    config._attn_implementation = None
    config.id2label = dict(enumerate(head.classes))
    config.label2id = {name: index for index, name in enumerate(head.classes)}
    try:
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(config)
    except ValueError:
        classifier = nn.Module()
    layers = [
        name
        for name, layer in classifier.named_children()
        if isinstance(layer, nn.Linear) and layer.bias is None
    ]
    if len(layers) != 1:
        raise InputError(
            f"Transformers has no such classifier for {config.model_type} models. Use `curlora "
            "predict`, or export with --no-head."
        )
    return classifier, layers[0]
