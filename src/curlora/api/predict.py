"""`curlora.predict` and `curlora.export_model`: use what a run trained."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from curlora.config import file_name
from curlora.config.saving import recorded_task
from curlora.data.tasks import load_unlabelled
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.report.console import terminal_progress
from curlora.store.folder import RunFolder
from curlora.store.selection import runs_of, stage_number

if TYPE_CHECKING:
    from curlora.runner.stored import TrainedStage


@dataclass(frozen=True)
class Prediction:
    prediction: str
    """The class, the choice, or the generated text."""
    probabilities: dict[str, float]
    """By class; for a multiple-choice row, of the chosen answer alone; empty for generation."""


def predict(
    folder: str | PathLike[str],
    rows: Any,
    *,
    task: str | None = None,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
    model: str | PathLike[str] | None = None,
    device: str = "auto",
    progress: bool = False,
) -> list[Prediction]:
    """Label new rows: a file, a data frame, or a list of texts or of dicts with the task's columns.

    By default with the last task, the folder's only adapter, its first seed and its last stage.
    `model` says where a local base model has moved to.
    """
    trained = _open(folder, method, seed, order, stage, model)
    info = trained.task_info(task)
    split = load_unlabelled(recorded_task(info.name, info.settings), rows)
    display = terminal_progress() if progress else Progress()
    with (
        trained.load(info, device) as (learner, loaded),
        display.activity(f"{trained.run.title}: label", len(split)) as advance,
    ):
        found = loaded.predict(learner, split, advance)
    display.say(f"Labelled {len(split):,} rows as {info.name} ({trained.title}).")
    chances: list[dict[str, float]] = [{} for _ in found.predictions]
    if found.classes and found.probabilities is not None:
        chances = [
            dict(zip(found.classes, row, strict=True)) for row in found.probabilities.tolist()
        ]
    elif "probability" in found.measures:
        pairs = zip(found.predictions, found.measures["probability"].tolist(), strict=True)
        chances = [{choice: chance} for choice, chance in pairs]
    return [Prediction(*row) for row in zip(found.predictions, chances, strict=True)]


def export_model(
    folder: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    format: Literal["peft", "lora", "merged"] = "peft",
    task: str | None = None,
    head: bool = True,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
    model: str | PathLike[str] | None = None,
) -> Path:
    """Write a PEFT adapter, a plain LoRA adapter or a merged model, and return its folder.

    With `head`, it is a classifier for `task`; without, it is the language model.
    """
    if format not in ("peft", "lora", "merged"):
        raise InputError(f'--format: "{format}" is not one of peft, lora and merged.')
    trained = _open(folder, method, seed, order, stage, model)
    info = trained.task_info(task)
    name = f"{trained.run.id}-stage{trained.number}-{file_name(info.name)}-{format}"
    target = trained.folder.path / "exports" / name if out is None else Path(out).expanduser()
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise InputError(f"{target}: is there already. Give a new or empty folder with --out.")

    from curlora.export.folder import write_export

    write_export(trained, info, format, head, target.absolute())
    return target


def _open(
    path: str | PathLike[str],
    method: str | None,
    seed: int | None,
    order: int | None,
    stage: str | int | None,
    model: str | PathLike[str] | None,
) -> "TrainedStage":
    folder = RunFolder(Path(path).expanduser())
    manifest = folder.require_manifest()
    run = runs_of(folder.run_infos(manifest), method, seed, order)[0]
    number = stage_number(run, stage)

    from curlora.runner.stored import TrainedStage

    return TrainedStage(folder, manifest, run, number, None if model is None else fspath(model))
