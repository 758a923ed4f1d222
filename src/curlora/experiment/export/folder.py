"""Write an export's folder: weights, tokenizer and model card."""

import json
import os
from pathlib import Path

from safetensors.torch import save_file

from curlora.errors import InputError
from curlora.experiment.export.card import SENTENCE_MODEL, THRESHOLDS, model_card
from curlora.experiment.export.encoders import write_encoder
from curlora.experiment.export.sentence_model import needs_sentence_model, write_sentence_model
from curlora.experiment.export.serving import copy_tokenizer, write_end_tokens
from curlora.experiment.export.weights import AdapterHead, write_adapter, write_merged
from curlora.experiment.runner.stored import Stored
from curlora.model.loading import load_config
from curlora.model.tensors import copied
from curlora.stats.calibration import COVERAGES
from curlora.store.manifest import ModelInfo, TaskInfo
from curlora.store.whole_folder import writing_whole_folder
from curlora.tasks.prompted import PromptedTask


def write_export(
    weights: Stored, stage: int, task: TaskInfo, form: str, with_head: bool, out: Path
) -> None:
    """Write a stage's weights, head, tokenizer and model card: all at once, or not at all.

    Args:
        weights: The stored run.
        stage: The stage's number.
        task: The task whose head, and under `isolated` whose adapter, is written.
        form: `peft`, `lora` or `merged`.
        with_head: Write a classifier, if the task has a head, and not the language model.
        out: A new or empty folder.
    """
    base = portable_base(weights)
    max_length = weights.training(task).max_length
    if form == "merged" and base.settings.get("quantize"):
        raise InputError(
            "merging into quantised weights rounds much of the update away. Use --format peft or "
            "lora."
        )
    with weights, weights.load(stage, task.name) as learner:
        model = learner.model
        tokenizer = model.tokenizer
        task_head = learner.heads[task.head] if task.head else None
        head = task_head if with_head else None
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if head:
            tokenizer.padding_side = "right"
        is_sentence_model = form == "merged" and bool(head and needs_sentence_model(model, head))
        with writing_whole_folder(out) as folder:
            if head and is_sentence_model:
                write_sentence_model(learner, head, max_length, folder)
            elif base.is_encoder:
                write_encoder(learner, head, base, form, folder)
            elif form == "merged":
                write_merged(learner, head, folder)
            else:
                config = load_config(weights.model_files)
                adapter_head = None
                if head and learner.changes_model:
                    adapter_head = AdapterHead.of_decoder(config, head)
                write_adapter(learner, adapter_head, base, folder, as_lora=form == "lora")
            if task_head and not head:
                save_file(copied(task_head.state_dict()), folder / "head.safetensors")
            if task_head:
                (folder / "labels.json").write_text(json.dumps(task_head.classes), encoding="utf-8")
            calibration = weights.calibration(stage, task.head) if head else None
            if calibration:
                thresholds = {share: calibration.threshold(share) for share in COVERAGES}
                (folder / THRESHOLDS).write_text(json.dumps(thresholds), encoding="utf-8")
            # As in the run, a text that spells "[SEP]" is only text.
            tokenizer_changes = {}
            if is_sentence_model or base.is_encoder:
                tokenizer_changes = {"split_special_tokens": True, "model_max_length": max_length}
            copy_tokenizer(weights.model_files, tokenizer, folder, tokenizer_changes)
            if not (head or base.is_encoder):
                write_end_tokens(model.network.generation_config, _end_tokens(weights), folder)
            layout = SENTENCE_MODEL if is_sentence_model else form
            card = model_card(weights, base, stage, task, layout, head.classes if head else None)
            (folder / "README.md").write_text(card, encoding="utf-8")


def portable_base(weights: Stored) -> ModelInfo:
    """Return a stored run's base model record, under a name that is fit to publish.

    A local model keeps the name that the user gave, or gets a path relative to the working
    directory. The name is never made absolute, which would publish the user's name and the layout
    of their disk.
    """
    if not weights.base.folder:
        return weights.base
    name = weights.given_model or weights.base.name
    folder = Path(weights.model_files.location)
    # A relative name began at the experiment file, and a loader's begins at the working folder.
    if Path(name).expanduser().resolve() != folder.resolve():
        try:
            name = Path(os.path.relpath(folder)).as_posix()
        except ValueError:  # on another Windows drive
            name = folder.name
    return weights.base.model_copy(update={"name": name})


def _end_tokens(weights: Stored) -> set[int]:
    """Return the ids of the tokens that end a reply in the run's prompted tasks."""
    tasks = (weights.task(info) for info in weights.manifest.tasks if not info.head)
    dialogues = (task.prompts.dialogue for task in tasks if isinstance(task, PromptedTask))
    return {token for each in dialogues for token in each.end_tokens if token is not None}
