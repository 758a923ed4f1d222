"""Write a repaired model in the form that its fine-tune came in."""

import json
from pathlib import Path

import torch
from peft import load_peft_weights
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from curlora.config import file_name
from curlora.data.checkpoints import STAGE_WEIGHTS
from curlora.data.model_files import ModelFiles
from curlora.export.folder import portable_base
from curlora.export.serving import SERVING_FILES, copy_files, copy_tokenizer
from curlora.export.weights import merged, save_model, write_adapter
from curlora.methods.adapters.saved import SavedAdapter, renamed_for
from curlora.methods.strategies.base import Combined
from curlora.model.learner import Learner
from curlora.model.tensors import add_prefix, copied, strip_prefix
from curlora.runner.scaled import UPDATE
from curlora.runner.snapshots import Snapshot
from curlora.runner.stored import Stored


def write_like_adapter(learner: Learner, source: Path, scale: float, folder: Path) -> None:
    """Write the adapter with the settings, names and dtypes that it has in `source`.

    Args:
        learner: Holds the adapter.
        source: The folder that it was read from.
        scale: What to multiply those parts of the update by that text never reaches.
        folder: Where to write.
    """
    weights, own = load_peft_weights(str(source), "cpu"), learner.adapter.state()
    names = renamed_for(learner.model.network, {key: key for key in weights})
    new = {names[key]: value for key, value in strip_prefix("default", own).items() if key in names}
    for key, old in weights.items():
        weights[key] = new.get(key, old * scale if UPDATE.search(key) else old).to(old.dtype)
    save_file(copied(weights), folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    copy_files(source, [CONFIG_NAME, *SERVING_FILES], folder)


def write_like_model(learner: Learner, source: ModelFiles, folder: Path) -> None:
    """Merge the small adapter, and write a whole model with the dtype and files of `source`."""
    save_model(merged(learner).to(saved_dtype(source)), folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        source.find(name)  # which downloads it, since a checkpoint's own tokenizer is never loaded
    copy_files((source.find("config.json") or Path()).parent, SERVING_FILES, folder)


def saved_dtype(model: ModelFiles) -> torch.dtype:
    name = model.config.get("dtype") or model.config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(name), torch.float32)


def write_like_stage(learner: Learner, run: Stored, folder: Path) -> None:
    """Write a stage for `start_from`, and the same weights for PEFT or Transformers to load."""
    stage, model = Snapshot.take(learner, Combined({}), key=""), folder
    if isinstance(learner.adapter, SavedAdapter):
        write_adapter(learner, None, portable_base(run), folder, as_lora=False)
    else:
        save_model(network := merged(learner), model := folder / "model")
        heads = add_prefix("head", strip_prefix("head", stage.tensors))
        weights = add_prefix("adapter", copied(dict(network.named_parameters())))
        stage = Snapshot(weights | heads, stage.notes | {"peft_config": None})
    stage.write(folder / STAGE_WEIGHTS)
    copy_tokenizer(run.model_files, learner.model.tokenizer, model)
    for name, head in learner.heads.items():
        (own := folder / "heads" / file_name(name)).mkdir(parents=True)
        save_file(copied(head.state_dict()), own / "head.safetensors")
        (own / "labels.json").write_text(json.dumps(head.classes), encoding="utf-8")
