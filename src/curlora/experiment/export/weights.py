"""Write the adapter, or the merged model, as a language model or a stock classifier."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, get_peft_model_state_dict
from safetensors.torch import load, save_file
from torch import nn
from transformers import AutoModelForSequenceClassification

from curlora.adapter import CURLoRAConfig, export_lora
from curlora.checkpoints.peft_adapter import PeftAdapter
from curlora.checkpoints.saved_adapter import renamed_for
from curlora.errors import InputError
from curlora.experiment.export.serving import add_older_rope_settings
from curlora.model.head import Head
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, copied
from curlora.store.manifest import ModelInfo


@dataclass(frozen=True)
class AdapterHead:
    """A classification head, in the form that a PEFT adapter saves under `modules_to_save`.

    Args:
        modules: The paths of the modules that the head replaces.
        weights: Those modules' weights, by name.
        classifier: The Transformers classifier that will load the adapter, if its layer names may
            differ from those of the trained model.
    """

    modules: list[str]
    weights: Tensors
    classifier: Any = None

    @classmethod
    def of_decoder(cls, config: Any, head: Head) -> "AdapterHead":
        """Return `head` as the output layer of the Transformers classifier for this `config`."""
        classifier, layer = empty_classifier(config, head)
        return cls([layer], {f"{layer}.weight": head.weight}, classifier)


def write_adapter(
    learner: Learner, head: AdapterHead | None, base: ModelInfo, folder: Path, *, as_lora: bool
) -> None:
    """Save a learner's adapter as a PEFT adapter folder.

    Args:
        learner: The model with its adapter.
        head: A classification head to save with the adapter, or None for a language model.
        base: The base model, which the adapter's config names.
        folder: Where to write.
        as_lora: Write a plain LoRA. CURLoRA is converted, and an adapter that has no exact LoRA
            form raises `InputError`.
    """
    adapter = learner.adapter
    if not isinstance(adapter, PeftAdapter):
        raise InputError("this method has no PEFT adapter. Use --format merged.")
    if adapter.replaces_embeddings:
        raise InputError("this adapter also replaces the embeddings. Use --format merged.")
    name = _combine_adapters(adapter)
    config = adapter.peft.peft_config[name]
    is_plain = type(config) is LoraConfig and not config.use_dora and adapter.can_be_disabled
    if as_lora and isinstance(config, CURLoRAConfig):
        export_lora(adapter.peft, folder)
    elif as_lora and not is_plain:
        raise InputError("this adapter has no exact LoRA form. Use --format peft or merged.")
    else:
        weights = get_peft_model_state_dict(adapter.peft, None, name, save_embedding_layers=False)
        config.save_pretrained(str(folder))
        save_file(copied(weights), folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})

    settings = json.loads((folder / CONFIG_NAME).read_bytes()) | {
        "auto_mapping": None,
        "base_model_name_or_path": base.name,
        "revision": None if base.folder else base.revision,
        "inference_mode": True,
        "task_type": "SEQ_CLS" if head else "CAUSAL_LM",
    }
    if head:
        settings["modules_to_save"] = [*(settings.get("modules_to_save") or ()), *head.modules]
        # From bytes, since Windows cannot replace a file that is mapped into memory.
        weights = load((folder / SAFETENSORS_WEIGHTS_NAME).read_bytes())
        weights = renamed_for(head.classifier, weights) if head.classifier else weights
        weights |= {f"base_model.model.{name}": weight for name, weight in head.weights.items()}
        save_file(copied(weights), folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    (folder / CONFIG_NAME).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _combine_adapters(adapter: PeftAdapter) -> str:
    """Return the name of a single PEFT adapter that holds the whole update.

    `orthogonal` trains several adapters. Those are summed into a new one.
    """
    names = list(adapter.peft.peft_config)
    if len(names) == 1:
        return names[0]
    tuner: Any = adapter.peft.base_model
    tuner.add_weighted_adapter(names, [1.0] * len(names), "whole", combination_type="cat")
    return "whole"


def write_merged(learner: Learner, head: Head | None, folder: Path) -> None:
    """Merge a learner's adapter and save the model in `folder`, as a classifier if given `head`."""
    config = learner.model.network.config
    classifier, head_layer = empty_classifier(config, head) if head else (None, "")
    network = merged(learner)
    if head and classifier:
        setattr(classifier, classifier.base_model_prefix, network.base_model)
        getattr(classifier, head_layer).weight = head.weight
        classifier.config.get_text_config().pad_token_id = learner.model.tokenizer.pad_token_id
        network = classifier
    save_model(network, folder)


def save_model(network: Any, folder: Path) -> None:
    """Save a network in `folder`, with RoPE settings that Transformers 4 can also read."""
    network.save_pretrained(folder)
    add_older_rope_settings(folder / "config.json")


def merged(learner: Learner) -> Any:
    """Merge a learner's adapter into its network in place, and return the network.

    Raises `InputError` if the adapter cannot be merged.
    """
    network: Any = learner.model.network
    if isinstance(learner.adapter, PeftAdapter):
        if learner.adapter.peft_config().get("layer_replication"):
            raise InputError(
                "replicated layers share their weights, so it cannot be merged. Use --format peft."
            )
        has_no_bias = (getattr(m, "bias", None) is None for m in learner.adapter.layers.values())
        if learner.adapter.peft_config().get("lora_bias") and any(has_no_bias):
            raise InputError(
                "this adapter adds a bias to layers that have none, so it cannot be merged. Use "
                "--format peft."
            )
        _untie_if_adapted(network)
        try:
            learner.adapter.merge()
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"PEFT cannot merge this adapter ({error}). Use --format peft."
            ) from None
    return network


def _untie_if_adapted(network: Any) -> None:
    """Untie the input and output embeddings if either has an adapter.

    Otherwise the update to one would be merged into both.
    """
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    bases: Any = (m.get_base_layer() if isinstance(m, BaseTunerLayer) else m for m in layers)
    input_layer, output_layer = bases
    if (
        output_layer is not None
        and input_layer.weight is output_layer.weight
        and (input_layer, output_layer) != layers
    ):
        output_layer.weight = nn.Parameter(output_layer.weight.clone(), requires_grad=False)
        network.config.tie_word_embeddings = False


def empty_classifier(config: Any, head: Head) -> tuple[Any, str]:
    """Return a weightless Transformers classifier for `config`, and its output layer's name.

    The classifier is on the meta device, and has the classes of `head`. Raises `InputError` if the
    head has a bias, or Transformers has no suitable classifier.
    """
    if head.bias is not None:
        raise InputError(
            "this head has a bias, and Transformers' classifiers have none, so they would predict "
            "differently. Use `curlora predict`, or export with --no-head."
        )
    config = deepcopy(config)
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
