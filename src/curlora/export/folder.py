"""An export as a whole: weights, head, tokenizer and card, written all at once or not at all."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import save_file

from curlora.engine.tensors import copied
from curlora.export.card import Card
from curlora.export.weights import write_adapter, write_merged
from curlora.records.atomic import storing
from curlora.records.types import Evaluation, TaskInfo
from curlora.runner.trained import TrainedStage


def write_export(
    stage: TrainedStage, task: TaskInfo, form: str, with_head: bool, out: Path
) -> None:
    base = stage.manifest.model
    assert base
    if base.folder:  # its name may be relative to the experiment file
        base = base.model_copy(update={"name": str(Path(stage.model_files({}).location).resolve())})
    # In float32, since merging into half precision would round a small update away.
    with stage.load(task, "cpu", dtype="float32") as (learner, _), storing(out):
        own_head = learner.heads[str(task.head)] if task.format == "head" else None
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
            is_curlora = (stage.snapshot.notes["peft_config"] or {}).get("peft_type") == "CURLORA"
            card = Card(
                manifest=stage.manifest,
                run=stage.run,
                stage=stage.number,
                task=task,
                training=stage.training(task),
                form=form,
                classes=head.classes if head else None,
                needs_curlora=is_curlora and form == "peft",
                measured=list(_measured(stage, task)),
            )
            (folder / "README.md").write_text(card.text(), encoding="utf-8")
            if out.exists():
                out.rmdir()
            folder.rename(out)


def _measured(
    stage: TrainedStage, exported: TaskInfo
) -> Iterator[tuple[str, float | None, float | None]]:
    folders = stage.folder.stages(stage.run)
    before, after = (folders[number].evaluation() for number in (0, stage.number))
    # There, the other figures come from weights that this export does not have.
    is_isolated = stage.is_isolated
    for task in [exported] if is_isolated else stage.manifest.tasks:
        if task.name in after.predictions:
            title = f"{task.name}, {task.metric} on {task.eval.rows:,} rows"
            yield title, _score(before, task.name), _score(after, task.name)
    for text in [] if is_isolated else stage.manifest.texts:
        title = f"{text.name}, perplexity on {text.scored_tokens:,} tokens"
        yield title, _perplexity(before, text.name), _perplexity(after, text.name)


def _score(evaluation: Evaluation, task: str) -> float | None:
    rows = evaluation.predictions.get(task)
    return float(rows.scores.mean()) if rows else None


def _perplexity(evaluation: Evaluation, text: str) -> float | None:
    windows = evaluation.windows.get(text)
    return windows.perplexity if windows else None
