"""Write the model card of an export: what it is, how to load it, and what was measured.

`repair` shares the helpers for its own card.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from curlora.config import TrainingConfig
from curlora.data.model_files import ModelFiles
from curlora.experiment.runner.stored import Stored
from curlora.model.loading import auto_class
from curlora.render.escaping import escape_markdown
from curlora.stats.calibration import COVERAGES, Calibration
from curlora.store.manifest import ModelInfo, TaskInfo

THRESHOLDS = "thresholds.json"
SENTENCE_MODEL = "sentence-transformers"
"""The form that replaces `merged` when only sentence-transformers can load the head."""


def model_card(
    weights: Stored,
    base: ModelInfo,
    stage: int,
    task: TaskInfo,
    form: str,
    classes: list[str] | None,
) -> str:
    """Return an export's model card in Markdown, with loading code and measured results.

    Args:
        weights: The stored run.
        base: The base model, under the name to publish.
        stage: The number of the exported stage.
        task: The exported task.
        form: `peft`, `lora`, `merged` or `SENTENCE_MODEL`.
        classes: The classifier's classes, or None if no classifier is exported.
    """
    run = weights.run
    libraries = {"merged": "transformers", SENTENCE_MODEL: SENTENCE_MODEL}
    header = {"library_name": libraries.get(form, "peft")}
    without_head = "feature-extraction" if base.is_encoder else "text-generation"
    header["pipeline_tag"] = "text-classification" if classes else without_head
    if not base.folder:
        header["base_model"] = base.name
    trained = [name for planned in run.stages[:stage] for name in planned.tasks]
    bits = base.settings.get("quantize")
    quantised = f", in {bits}" if bits else ""
    peft_type = (weights.snapshot(stage).notes["peft_config"] or {}).get("peft_type")
    code = _loading_code(form, classes, peft_type, weights.model_files)
    sections = [
        front_matter(header),
        f"# {escape_markdown(run.method)} for {escape_markdown(task.name)}",
        f"{escape_markdown(public_name(base.name))} (revision {base.revision}{quantised}), "
        f"fine-tuned with seed {run.seed} on: "
        f"{escape_markdown(', '.join(trained)) or 'nothing yet'}.",
        "## Use",
        "\n".join(["```python", *code, "```"]),
        _input_steps(task.settings, weights.training(task), base.settings),
        "## Measured results",
        "From this one run, so they say nothing of the variance between seeds.",
        "\n".join(_results_table(weights, stage, task, is_classifier=bool(classes))),
    ]
    calibration = weights.calibration(stage, task.head) if classes else None
    if calibration:
        sections += _abstaining(calibration)
    amendments = [
        each
        for each in weights.manifest.amendments
        if task.name in each.tasks or each.head == task.head
    ]
    if amendments:
        lines = (f"- {a.date}: {escape_markdown(' '.join(a.sentences()))}" for a in amendments)
        sections += ["## Amendments", "\n".join(lines)]
    supported = {each.name for each in _tasks_of_export(weights, task, bool(classes))}
    unsupported = [name for name in trained if name not in supported]
    if unsupported:
        sections.append(
            f"This export cannot do {escape_markdown(', '.join(unsupported))}. "
            "`curlora export --task` writes another for each."
        )
    return "\n\n".join(sections) + "\n"


def _abstaining(calibration: Calibration) -> list[str]:
    """Return the card's section on the probabilities below which a text should get no class."""
    lines = ["| coverage | threshold | accuracy on the rows kept |", "|---:|---:|---:|"]
    for share in COVERAGES:
        threshold, accuracy = calibration.threshold(share), calibration.accuracy(share)
        lines.append(f"| {share:.0%} | {threshold:.4f} | {accuracy:.3f} |")
    return [
        "## Abstaining",
        "Give a text no class if the highest softmax probability is below a threshold. Coverage is "
        f"the share of {len(calibration.confidence):,} held-out rows that reach it. "
        f"`{THRESHOLDS}` has the thresholds in full, by coverage.",
        "\n".join(lines),
    ]


def public_name(model: str) -> str:
    """Return a model name that is safe to publish: an absolute path is cut to its last part."""
    return Path(model).name if Path(model).is_absolute() else model


def _tasks_of_export(weights: Stored, exported: TaskInfo, is_classifier: bool) -> list[TaskInfo]:
    """Return the tasks that an export can answer, with its one adapter and at most one head."""
    if weights.run.traits.is_isolated:
        return [exported.amended or exported]
    # A language model has the exported task's head beside it, in a file of its own.
    heads = {exported.head} if is_classifier else {exported.head, None}
    return [task for task in weights.manifest.as_amended().tasks if task.head in heads]


def _loading_code(
    form: str, classes: list[str] | None, peft_type: str | None, base: ModelFiles
) -> Iterator[str]:
    """Yield lines of Python that load the export from `folder`."""
    if form == SENTENCE_MODEL:
        yield "import json\nfrom pathlib import Path\n"
        yield "from sentence_transformers import SentenceTransformer\n"
        yield "model = SentenceTransformer(folder)"
        yield 'classes = json.loads(Path(folder, "labels.json").read_text())'
        yield 'logits = model.encode(["a text"])  # or, for pairs, [["a text", "another"]]'
        yield "answers = [classes[index] for index in logits.argmax(1)]"
        return
    headless_loader = "AutoModel" if base.encoder else auto_class(base).__name__
    loader = "AutoModelForSequenceClassification" if classes else headless_loader
    if form == "merged":
        extra_import = ", pipeline" if classes and base.encoder else ""
        yield f"from transformers import {loader}, AutoTokenizer{extra_import}\n"
        yield "tokenizer = AutoTokenizer.from_pretrained(folder)"
        yield f"model = {loader}.from_pretrained(folder)"
        if classes and base.encoder:
            yield 'classify = pipeline("text-classification", folder, truncation=True)'
        return
    if form == "peft" and peft_type == "CURLORA":
        yield "import curlora.adapter  # registers CURLoRA with PEFT"
    yield "from peft import PeftConfig, PeftModel"
    extra_import = "" if classes else ", GenerationConfig"
    yield f"from transformers import {loader}, AutoTokenizer{extra_import}\n"
    yield "tokenizer = AutoTokenizer.from_pretrained(folder)"
    yield "saved = PeftConfig.from_pretrained(folder)"
    arguments = "saved.base_model_name_or_path, revision=saved.revision"
    if classes:
        names = repr(dict(enumerate(classes))).replace("`", r"\x60").replace("<", r"\x3c")
        if base.classes:
            arguments += ", ignore_mismatched_sizes=True"
        if "classifier_pooling" in base.config:
            arguments += f", classifier_pooling={base.settings.pooling!r}"
        yield f"base = {loader}.from_pretrained(\n    {arguments}, id2label={names}\n)"
        yield "base.config.get_text_config().pad_token_id = tokenizer.pad_token_id"
    else:
        yield f"base = {loader}.from_pretrained({arguments})"
        yield "base.generation_config = GenerationConfig.from_pretrained(folder)"
    yield "model = PeftModel.from_pretrained(base, folder)"


def _input_steps(settings: dict[str, Any], training: TrainingConfig, model: dict[str, Any]) -> str:
    """Return sentences that tell a user how to prepare inputs as they were in training.

    `settings` are the task's settings, and `model` the base model's.
    """
    steps = []
    if training.strip_text:
        steps.append("Strip the space around each text.")
    prompt = settings.get("prompt")
    if prompt:
        steps.append(f"Put the texts into the prompt {escape_markdown(repr(prompt))}.")
    elif len(settings.get("text", ())) > 1:
        if training.pair_separator is None:
            how = "to the tokenizer as a pair"
        else:
            how = f"joined by {escape_markdown(repr(training.pair_separator))}"
        steps.append(f"Give {escape_markdown(' and '.join(settings['text']))} {how}.")
    if settings.get("chat") or settings.get("messages"):
        arguments = model.get("chat_template_kwargs")
        given = f", with {escape_markdown(repr(arguments))}" if arguments else ""
        steps.append(f"Apply the chat template{given}.")
    if training.readout == "last_position":
        steps.append("The head was trained at padded positions; Transformers reads the last token.")
    steps.append(f"Inputs were cut to {training.max_length} tokens, the longest text first.")
    return " ".join(steps)


def _results_table(
    weights: Stored, stage: int, exported: TaskInfo, is_classifier: bool
) -> Iterator[str]:
    """Yield the lines of a Markdown table of scores and perplexity, before and after training."""
    folders = weights.folder.stages(weights.run)
    before, after = (folders[number].evaluation().summary() for number in (0, stage))
    titles = {
        f"score/{task.name}": f"{task.name}, {task.metric} on {task.eval.rows:,} rows"
        for task in _tasks_of_export(weights, exported, is_classifier)
        if f"score/{task.name}" in after
    }
    # Under `isolated`, perplexity is that of weights which this export does not have.
    predicts_tokens = not (
        is_classifier or weights.base.is_encoder or weights.run.traits.is_isolated
    )
    if predicts_tokens:
        for text in weights.manifest.texts:
            title = f"{text.name}, perplexity on {text.scored_tokens:,} tokens"
            titles[f"perplexity/{text.name}"] = title
    yield "| | before training | this export |\n|---|---:|---:|"
    for key, title in titles.items():
        cells = (f"{values[key]:.3f}" if key in values else "" for values in (before, after))
        yield f"| {escape_markdown(title)} | {' | '.join(cells)} |"


def front_matter(header: dict[str, str]) -> str:
    """Return `header` as the YAML front matter of a model card."""
    return "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in header.items()), "---"])
