"""The model card of an export: what it is, how to load it, and what was measured."""

import json
from dataclasses import dataclass

from curlora.experiment import Training
from curlora.records.types import Manifest, RunInfo, TaskInfo


@dataclass(frozen=True)
class Card:
    manifest: Manifest
    run: RunInfo
    stage: int
    task: TaskInfo
    training: Training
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
