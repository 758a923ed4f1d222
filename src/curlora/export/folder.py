"""Write an export's folder, and its model card."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from curlora.config import TrainingConfig
from curlora.export.weights import write_adapter, write_merged
from curlora.model.tensors import copied
from curlora.runner.stored import Stored
from curlora.store.files import storing
from curlora.store.types import TaskInfo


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
    base = weights.base
    if base.folder:  # its name may be relative to the experiment file
        base = base.model_copy(update={"name": str(Path(weights.model_files.location).resolve())})
    with weights, weights.load(stage, task.name) as learner, storing(out):
        own_head = learner.heads[task.head] if task.head else None
        head, tokenizer = own_head if with_head else None, learner.model.tokenizer
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "right" if head else tokenizer.padding_side
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            try:
                if form == "merged":
                    write_merged(learner, head, base, folder)
                else:
                    write_adapter(learner, head, base, folder, as_lora=form == "lora")
                if own_head and not head:
                    save_file(copied(own_head.state_dict()), folder / "head.safetensors")
            except SafetensorError as error:
                raise OSError(str(error)) from None
            if own_head:
                (folder / "labels.json").write_text(json.dumps(own_head.classes), encoding="utf-8")
            tokenizer.save_pretrained(folder)
            card = _model_card(weights, stage, task, form, head.classes if head else None)
            (folder / "README.md").write_text(card, encoding="utf-8")
            if out.exists():
                out.rmdir()
            folder.rename(out)


def _model_card(
    weights: Stored, stage: int, task: TaskInfo, form: str, classes: list[str] | None
) -> str:
    """Say what an export is, how to load it, and what was measured."""
    base, run = weights.base, weights.run
    header = {"library_name": "transformers" if form == "merged" else "peft"}
    header["pipeline_tag"] = "text-classification" if classes else "text-generation"
    header |= {} if base.folder else {"base_model": base.name}
    trained = [name for planned in run.stages[:stage] for name in planned.tasks]
    quantised = f", in {bits}" if (bits := base.settings.get("quantize")) else ""
    peft_type = (weights.snapshot(stage).notes["peft_config"] or {}).get("peft_type")
    sections = [
        "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in header.items()), "---"]),
        f"# {run.method} for {task.name}",
        f"{base.name} (revision {base.revision}{quantised}), fine-tuned with seed {run.seed} on: "
        f"{', '.join(trained) or 'nothing yet'}.",
        "## Use",
        "\n".join(["```python", *_loading_code(form, classes, peft_type), "```"]),
        _input_steps(task.settings, weights.task(task).training),
        "## Measured results",
        "From this one run, so they say nothing of the variance between seeds.",
        "\n".join(_results_table(weights, stage, task)),
    ]
    return "\n\n".join(sections) + "\n"


def _loading_code(form: str, classes: list[str] | None, peft_type: str | None) -> Iterator[str]:
    library, prefix = ("transformers", "Auto") if form == "merged" else ("peft", "AutoPeft")
    loader = f"{prefix}ModelFor{'SequenceClassification' if classes else 'CausalLM'}"
    arguments = "folder"
    if classes and form != "merged":
        arguments += f", id2label={dict(enumerate(classes))!r}, pad_token_id=tokenizer.pad_token_id"
    if form == "peft" and peft_type == "CURLORA":
        yield "import curlora.adapter  # registers CURLoRA with PEFT"
    yield f"from {library} import {loader}\nfrom transformers import AutoTokenizer\n"
    yield "tokenizer = AutoTokenizer.from_pretrained(folder)"
    yield f"model = {loader}.from_pretrained({arguments})"


def _input_steps(settings: dict[str, Any], training: TrainingConfig) -> str:
    steps = ["Strip the space around each text."] * training.strip_text
    if prompt := settings.get("prompt"):
        steps.append(f"Put the texts into the prompt `{prompt!r}`.")
    elif len(settings.get("text", ())) > 1:
        how = f"joined by `{training.pair_separator!r}`"
        how = "to the tokenizer as a pair" if training.pair_separator is None else how
        steps.append(f"Give {' and '.join(settings['text'])} {how}.")
    if settings.get("chat") or settings.get("messages"):
        steps.append("Apply the chat template.")
    if training.readout == "last_position":
        steps.append("The head was trained at padded positions; Transformers reads the last token.")
    steps.append(f"Inputs were cut to {training.max_length} tokens, the longest text first.")
    return " ".join(steps)


def _results_table(weights: Stored, stage: int, exported: TaskInfo) -> Iterator[str]:
    folders = weights.folder.stages(weights.run)
    before, after = (folders[number].evaluation().summary() for number in (0, stage))
    # Under `isolated`, the other figures come from weights that this export does not have.
    is_isolated = weights.run.traits.is_isolated
    titles = {
        f"score/{task.name}": f"{task.name}, {task.metric} on {task.eval.rows:,} rows"
        for task in ([exported] if is_isolated else weights.manifest.tasks)
        if f"score/{task.name}" in after
    }
    for text in [] if is_isolated else weights.manifest.texts:
        title = f"{text.name}, perplexity on {text.scored_tokens:,} tokens"
        titles[f"perplexity/{text.name}"] = title
    yield "| | before training | this export |\n|---|---:|---:|"
    for key, title in titles.items():
        cells = (f"{values[key]:.3f}" if key in values else "" for values in (before, after))
        yield f"| {title.replace('|', '/')} | {' | '.join(cells)} |"
