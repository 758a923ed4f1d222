"""Write an export's folder, and its model card."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import save_file

from curlora.config import TrainingConfig
from curlora.export.weights import write_adapter, write_merged
from curlora.model.tensors import copied
from curlora.runner.stored import Stored
from curlora.store.files import storing
from curlora.store.types import Evaluation, Manifest, RunInfo, TaskInfo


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
            is_curlora = (weights.snapshot(stage).notes["peft_config"] or {}).get(
                "peft_type"
            ) == "CURLORA"
            card = Card(
                manifest=weights.manifest,
                run=weights.run,
                stage=stage,
                task=task,
                training=weights.task(task).training,
                form=form,
                classes=head.classes if head else None,
                needs_curlora=is_curlora and form == "peft",
                measured=list(_measured(weights, stage, task)),
            )
            (folder / "README.md").write_text(card.text(), encoding="utf-8")
            if out.exists():
                out.rmdir()
            folder.rename(out)


def _measured(
    weights: Stored, stage: int, exported: TaskInfo
) -> Iterator[tuple[str, float | None, float | None]]:
    """Yield each figure's title, its value before training, and its value at this stage."""
    folders = weights.folder.stages(weights.run)
    before, after = (folders[number].evaluation() for number in (0, stage))
    # There, the other figures come from weights that this export does not have.
    is_isolated = weights.run.traits.is_isolated
    for task in [exported] if is_isolated else weights.manifest.tasks:
        if task.name in after.predictions:
            title = f"{task.name}, {task.metric} on {task.eval.rows:,} rows"
            yield title, _score(before, task.name), _score(after, task.name)
    for text in [] if is_isolated else weights.manifest.texts:
        title = f"{text.name}, perplexity on {text.scored_tokens:,} tokens"
        yield title, _perplexity(before, text.name), _perplexity(after, text.name)


def _score(evaluation: Evaluation, task: str) -> float | None:
    rows = evaluation.predictions.get(task)
    return float(rows.scores.mean()) if rows else None


def _perplexity(evaluation: Evaluation, text: str) -> float | None:
    windows = evaluation.windows.get(text)
    return windows.perplexity if windows else None


@dataclass(frozen=True)
class Card:
    """The model card of an export: what it is, how to load it, and what was measured."""

    manifest: Manifest
    run: RunInfo
    stage: int
    task: TaskInfo
    training: TrainingConfig
    form: str
    classes: list[str] | None
    """The head's outputs, if the export has one."""
    needs_curlora: bool
    measured: list[tuple[str, float | None, float | None]]
    """What was measured, before training and at this stage."""

    def text(self) -> str:
        base = self.manifest.model
        assert base
        header = {"library_name": "transformers" if self.form == "merged" else "peft"}
        header["pipeline_tag"] = "text-classification" if self.classes else "text-generation"
        header |= {} if base.folder else {"base_model": base.name}
        trained = [task for stage in self.run.stages[: self.stage] for task in stage.tasks]
        quantised = f", in {bits}" if (bits := base.settings.get("quantize")) else ""
        sections = [
            "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in header.items()), "---"]),
            f"# {self.run.method} for {self.task.name}",
            f"{base.name} (revision {base.revision}{quantised}), fine-tuned with seed "
            f"{self.run.seed} on: {', '.join(trained) or 'nothing yet'}.",
            "## Use",
            "\n".join(["```python", *self._loading(), "```"]),
            self._inputs(),
            "## Measured results",
            "From this one run, so they say nothing of the variance between seeds.",
            self._table(),
        ]
        return "\n\n".join(sections) + "\n"

    def _loading(self) -> list[str]:
        library, prefix = (
            ("transformers", "Auto") if self.form == "merged" else ("peft", "AutoPeft")
        )
        loader = f"{prefix}ModelFor{'SequenceClassification' if self.classes else 'CausalLM'}"
        arguments = "folder"
        if self.classes and self.form != "merged":
            labels = dict(enumerate(self.classes))
            arguments += f", id2label={labels!r}, pad_token_id=tokenizer.pad_token_id"
        return [
            *(["import curlora.adapter  # registers CURLoRA with PEFT"] * self.needs_curlora),
            f"from {library} import {loader}",
            "from transformers import AutoTokenizer",
            "",
            "tokenizer = AutoTokenizer.from_pretrained(folder)",
            f"model = {loader}.from_pretrained({arguments})",
        ]

    def _inputs(self) -> str:
        training, settings = self.training, self.task.settings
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
            steps.append(
                "The head was trained at padded positions; Transformers reads the last token."
            )
        steps.append(f"Inputs were cut to {training.max_length} tokens, the longest text first.")
        return " ".join(steps)

    def _table(self) -> str:
        def cell(value: float | None) -> str:
            return "" if value is None else f"{value:.3f}"

        lines = ["| | before training | this export |", "|---|---:|---:|"]
        for name, before, after in self.measured:
            lines.append(f"| {name.replace('|', '/')} | {cell(before)} | {cell(after)} |")
        return "\n".join(lines)
