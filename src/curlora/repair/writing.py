"""Write a repaired model in the form that its fine-tune came in."""

import json
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from curlora.checkpoints.adapter_files import read_adapter_weights
from curlora.checkpoints.mlx_adapters import peft_name, transposed
from curlora.checkpoints.saved_adapter import SavedAdapter, renamed_for
from curlora.checkpoints.snapshots import Snapshot
from curlora.config import file_name
from curlora.data.amendments import retired_classes
from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import MLX_WEIGHTS, is_mlx_file
from curlora.errors import InputError
from curlora.experiment.export.folder import portable_base
from curlora.experiment.export.serving import SERVING_FILES, copy_files, copy_tokenizer
from curlora.experiment.export.weights import merged, save_model, write_adapter
from curlora.experiment.runner.stored import Stored
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, add_prefix, copied, rounded_at_random, strip_prefix
from curlora.repair.scaled import UPDATE
from curlora.store.folder import STAGE_WEIGHTS


def write_like_adapter(
    learner: Learner, source: Path, base: ModelFiles, scale: float, folder: Path
) -> None:
    """Write the adapter with the format, settings, names and dtypes that it has in `source`.

    Args:
        learner: Holds the adapter.
        source: The folder that it was read from, or one of MLX-LM's files.
        base: Its base model.
        scale: Multiplies the saved update factors that the learner lacks, since text never
            reaches their layers (a vision tower's, for example).
        folder: Where to write.
    """
    file, old = read_adapter_weights(source)
    if not is_mlx_file(file):
        new = _peft_weights(learner, old, scale)
        save_file(copied(new), folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    elif isinstance(learner.adapter, SavedAdapter):
        in_peft = {peft_name(name, base): transposed(tensor) for name, tensor in old.items()}
        in_peft = _peft_weights(learner, in_peft, scale)
        new = {name: transposed(in_peft[peft_name(name, base)]) for name in old}
        save_file(copied(new), folder / MLX_WEIGHTS, {"format": "mlx"})
    else:
        save_file(copied(_trained_layers(learner, old)), folder / MLX_WEIGHTS, {"format": "mlx"})
    copy_files(file.parent, [CONFIG_NAME, *SERVING_FILES], folder)


def require_same_names(learner: Learner, source: Path) -> None:
    """Raise `InputError` if PEFT loaded the adapter in `source` under other names than its own.

    It does so when it fuses the LoRAs of a model's experts. Their training could not be written.
    """
    file, old = read_adapter_weights(source)
    if is_mlx_file(file):
        return
    loaded = strip_prefix("default", learner.adapter.state())
    if any(map(UPDATE.search, loaded.keys() - renamed_for(learner.model.network, old).keys())):
        raise InputError(
            f"{source}: PEFT fuses its experts' weights as it loads them, so a repair could not be "
            "written in the same form. Load it with `PeftModel.from_pretrained`, save it with "
            "`save_pretrained`, and repair that copy."
        )


def _peft_weights(learner: Learner, old: Tensors, scale: float) -> Tensors:
    """Return the learner's adapter weights under the names and dtypes of the original, `old`.

    A tensor that the learner lacks is copied from `old`, times `scale` if it is an update factor.
    """
    state = strip_prefix("default", learner.adapter.state())
    names = renamed_for(learner.model.network, {key: key for key in old})
    new = {names[key]: value for key, value in state.items() if key in names}
    weights = {}
    for key, original in old.items():
        if key in new:
            weight = new[key]
        elif UPDATE.search(key):
            weight = original * scale
        else:
            weight = original
        weights[key] = weight.to(original.dtype)
    return weights


def _trained_layers(learner: Learner, old: Tensors) -> Tensors:
    """Return the merged weights to save for an MLX-LM `full` fine-tune, in the dtypes of `old`.

    Every transformer layer is included, since a repair trains them all and not only those in `old`.
    """
    dtype = next(iter(old.values())).dtype
    return {
        name: weight.to(old[name].dtype if name in old else dtype)
        for name, weight in merged(learner).named_parameters()
        if name in old or name.startswith("model.layers.")
    }


def write_like_model(learner: Learner, source: ModelFiles, folder: Path) -> None:
    """Merge any LoRA, and save a full model to `folder` with the dtype and files of `source`."""
    network = merged(learner)
    dtype = getattr(torch, source.saved_dtype)
    for number, weight in enumerate(network.parameters()):
        if weight.dtype == torch.float32:
            weight.data = rounded_at_random(weight.data, dtype, seed=number)
    save_model(network.to(dtype), folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        source.find(name)  # which downloads it, since a checkpoint's own tokenizer is never loaded
    copy_files((source.find("config.json") or Path()).parent, SERVING_FILES, folder)


def write_like_stage(learner: Learner, run: Stored, folder: Path) -> None:
    """Save a repaired stage both for `start_from` and in a form that PEFT or Transformers loads.

    Args:
        learner: The repaired model, with its heads.
        run: The run that the stage belongs to.
        folder: Where to write.
    """
    stage = Snapshot.take(learner, {}, key="")
    if isinstance(learner.adapter, SavedAdapter):
        model_folder = folder
        write_adapter(learner, None, portable_base(run), folder, as_lora=False)
    else:
        network = merged(learner)
        model_folder = folder / "model"
        save_model(network, model_folder)
        heads = add_prefix("head", strip_prefix("head", stage.tensors))
        weights = add_prefix("adapter", copied(dict(network.named_parameters())))
        stage = Snapshot(weights | heads, stage.notes | {"peft_config": None})
    stage.write(folder / STAGE_WEIGHTS)
    copy_tokenizer(run.model_files, learner.model.tokenizer, model_folder)
    for name, trained in learner.heads.items():
        head = trained.without(retired_classes(name, run.manifest.amendments))
        head_folder = folder / "heads" / file_name(name)
        head_folder.mkdir(parents=True)
        save_file(copied(head.state_dict()), head_folder / "head.safetensors")
        (head_folder / "labels.json").write_text(json.dumps(head.classes), encoding="utf-8")
