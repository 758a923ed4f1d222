"""Read an encoder's family, pooling and classification head from its configuration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from curlora.data.cells import label_key
from curlora.errors import InputError
from curlora.names import format_names

AVERAGING_KEY = "last_layer_averages"
"""Marks the config.json of an export whose last layer only does the mean pooling."""


@dataclass(frozen=True)
class Family:
    """The layout of Transformers' sequence classifier for one type of encoder.

    The classifier pools the last hidden states, passes the result through a *neck* (a dense layer
    and an activation), and then through the output layer.

    Args:
        dense: The path of the neck's dense layer.
        activation: The activation's name, or the key of config.json that holds it.
        output: The path of the output layer.
        norm: The path of a normalisation that ends the neck, if there is one.
        layers: The path of the list of layers within the encoder, if one more layer can be made
            to average the states.
        counts_from_padding: Whether position ids start at the padding token's id plus one.
    """

    dense: str
    activation: str
    output: str = "classifier"
    norm: str | None = None
    layers: str | None = "encoder.layer"
    counts_from_padding: bool = False


_IN_CLASSIFIER: Any = {"dense": "classifier.dense", "output": "classifier.out_proj"}
_ROBERTA = Family(activation="tanh", counts_from_padding=True, **_IN_CLASSIFIER)
FAMILIES = {
    "bert": Family("bert.pooler.dense", "tanh"),
    "distilbert": Family("pre_classifier", "relu", layers="transformer.layer"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
    # Its layers share a bias by distance, so none can attend evenly.
    "mpnet": Family(activation="tanh", layers=None, counts_from_padding=True, **_IN_CLASSIFIER),
    "modernbert": Family("head.dense", "classifier_activation", norm="head.norm", layers=None),
    "electra": Family(activation="gelu", **_IN_CLASSIFIER),
    "deberta-v2": Family("pooler.dense", "pooler_hidden_act"),
}


def family_of(config: dict[str, Any]) -> Family | None:
    """Return an encoder's `Family` from its parsed config.json, or None for any other model."""
    return None if config.get("is_decoder") else FAMILIES.get(str(config.get("model_type")))


def is_classifier(config: dict[str, Any]) -> bool:
    """Return whether a parsed config.json describes a model with a sequence classification head."""
    return "ForSequenceClassification" in str(config.get("architectures"))


def class_names(config: dict[str, Any]) -> list[str]:
    """Return a classifier's class names in order of id, from its parsed config.json.

    Unnamed classes, such as "LABEL_0", are returned as "0", "1" and so on.
    """
    names = config.get("id2label") or dict(enumerate(map(str, range(config.get("num_labels", 2)))))
    ordered = (str(names[key]) for key in sorted(names, key=int))
    return [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in ordered]


def not_single_label(config: dict[str, Any]) -> str | None:
    """Return why a parsed config.json is not a single-label classifier's, or None if it is.

    The reasons are regression, multi-label classification, and two classes with the same name.
    """
    names = class_names(config)
    if len(names) < 2 or config.get("problem_type") == "regression":
        return "it gives a number, and not a class"
    if config.get("problem_type") == "multi_label_classification":
        return "it gives several labels to a row"
    if len(set(map(label_key, names))) < len(names):
        return "two of its classes have one name"
    return None


def mixes_numbers_and_names(labels: Sequence[str], classes: Sequence[str]) -> bool:
    """Return whether `labels` are all numbers and a head's `classes` are names, or the reverse.

    The result is False if either list is empty, or if the two have a value in common.
    """
    if not labels or not classes:
        return False
    labels_are_numbers = all(map(str.isdecimal, labels))
    classes_are_numbers = all(map(str.isdecimal, classes))
    return labels_are_numbers != classes_are_numbers and set(labels).isdisjoint(classes)


def refuse_other_notation(task: str, labels: Sequence[str], classes: Sequence[str]) -> None:
    """Raise `InputError` if labels are numbers and a classifier's classes names, or the reverse.

    Args:
        task: The task's name, for the error message.
        labels: The task's labels.
        classes: The classes of the model's classification head.
    """
    if not mixes_numbers_and_names(labels, classes):
        return
    remedy = (
        "Put the names in its label column, or list them under the task's `labels`."
        if labels[0].isdecimal()
        else "Name the classes under `id2label` in the model's config.json, or give each label "
        "its number under the task's `labels`."
    )
    raise InputError(
        f"{task}: its labels are {format_names([*labels])}, and the classifier's are "
        f"{format_names([*classes])}, so they cannot be matched. {remedy}"
    )


def pooling_modes(settings: dict[str, Any]) -> list[str]:
    """Return the pooling modes, such as ["mean"], that a sentence-transformers config turns on.

    Args:
        settings: The Pooling module's config.json, with either a `pooling_mode` key or the older
            `pooling_mode_*` flags.
    """
    modes = settings.get("pooling_mode")
    if modes:
        return [modes] if isinstance(modes, str) else list(modes)
    keys = (key for key, is_on in settings.items() if is_on and key.startswith("pooling_mode_"))
    return [re.sub("^pooling_mode_|_tokens?$", "", key) for key in keys]
