"""`curlora.predict`: label new rows with what a run trained."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from curlora.api.prepare import open_stored
from curlora.config.saving import recorded_task
from curlora.data.tasks import load_unlabelled
from curlora.progress import Progress
from curlora.report.console import terminal_progress


@dataclass(frozen=True)
class Prediction:
    """The answer for one row."""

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
    """Label new rows with the weights of one stage of a run.

    Args:
        folder: The run folder.
        rows: A file, a data frame, or a list of texts or of dicts with the task's columns.
        task: The task to answer. By default the one that was trained last.
        method: The method, as `--method` names it. By default the only one besides the controls.
        seed: The run's seed. By default the first.
        order: The number of the run's task order. By default the first.
        stage: A stage's number, or the task that it trained. By default the last.
        model: Where the base model is, if it has moved.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        progress: Show progress on stderr.
    Returns:
        One prediction for each row, in order.
    """
    weights, number = open_stored(folder, method, seed, order, stage, model, device=device)
    info, title = weights.task_info(number, task), weights.run.title
    split = load_unlabelled(recorded_task(info.name, info.settings), rows)
    display = terminal_progress() if progress else Progress()
    with (
        weights,
        weights.load(number, info.name) as learner,
        display.activity(f"{title}: label", len(split)) as advance,
    ):
        found = weights.task(info).predict(learner, split, advance)
    display.say(f"Labelled {len(split):,} rows as {info.name} ({title}, stage {number}).")
    chances: list[dict[str, float]] = [{} for _ in found.predictions]
    if found.classes and found.probabilities is not None:
        chances = [
            dict(zip(found.classes, row, strict=True)) for row in found.probabilities.tolist()
        ]
    elif "probability" in found.measures:
        pairs = zip(found.predictions, found.measures["probability"].tolist(), strict=True)
        chances = [{choice: chance} for choice, chance in pairs]
    return [Prediction(*row) for row in zip(found.predictions, chances, strict=True)]
