"""`curlora.predict`: label new rows with what a run trained."""

import warnings
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curlora.config import DataSource
from curlora.config.document import Document
from curlora.config.saving import recorded_task
from curlora.config.sources import GivenRows
from curlora.data.tasks import load_unlabelled
from curlora.errors import InputError
from curlora.experiment.api.prepare import open_stored
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.store.manifest import TaskInfo

if TYPE_CHECKING:
    from curlora.experiment.runner.stored import Stored


@dataclass(frozen=True)
class Prediction:
    """The answer for one row."""

    prediction: str
    """The class, the choice, or the generated text. Empty if the classifier abstains."""
    probabilities: dict[str, float]
    """By class; for a multiple-choice row, of the chosen answer alone; empty for generation."""


def predict(
    folder: str | PathLike[str],
    rows: Any,
    *,
    coverage: float | None = None,
    task: str | None = None,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
    model: str | PathLike[str] | None = None,
    device: str = "auto",
    progress: bool = False,
    **reading: Any,
) -> list[Prediction]:
    """Label new rows with the weights of one stage of a run.

    Args:
        folder: The run folder.
        rows: A file, a data frame, or a list of texts or of dicts with the task's columns.
        coverage: Give no class to a row below the threshold that keeps this share of the held-out
            rows. By default every row gets one.
        task: The task to answer, or its head. By default the one that was trained last.
        method: The method, as `--method` names it. By default the only one besides the controls.
        seed: The run's seed. By default the first.
        order: The number of the run's task order. By default the first.
        stage: A stage's number, or the task that it trained. By default the last.
        model: Where the base model is, if it has moved.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        progress: Show progress, and notices about how the rows were read, on stderr. Otherwise
            such notices are warnings.
        reading: How to read a file, as for a task's source: `encoding`, `separator`, `quotes`,
            `header`, `columns`, `sheet` or `split`.
    Returns:
        One prediction for each row, in order. A row without text gets an empty one.
    """
    weights, number = open_stored(folder, method, seed, order, stage, model, device=device)
    info = weights.task_info(number, task)
    title = weights.run.title
    threshold = abstention_threshold(weights, number, info, coverage)
    unlabelled = load_unlabelled(recorded_task(info.name, info.settings), _source(rows, reading))
    split = unlabelled.split(unlabelled.usable)
    display = terminal_progress() if progress else Progress()
    for notice in unlabelled.notices:
        if progress:
            display.say(notice)
        else:
            warnings.warn(notice, stacklevel=2)
    with (
        weights,
        weights.load(number, info.name) as learner,
        display.activity(f"{title}: label", len(split)) as advance,
    ):
        output = weights.task(info).predict(learner, split, advance)
    display.say(f"Labelled {len(split):,} rows as {info.name} ({title}, stage {number}).")
    if output.classes and output.probabilities is not None:
        found = class_predictions(output.classes, output.probabilities.tolist(), threshold)
    elif "probability" in output.measures:
        pairs = zip(output.predictions, output.measures["probability"].tolist(), strict=True)
        found = [Prediction(choice, {choice: probability}) for choice, probability in pairs]
    else:
        found = [Prediction(text, {}) for text in output.predictions]
    if coverage is not None:
        unsure = sum(not each.prediction for each in found)
        display.say(
            f"{unsure:,} of them are below the threshold of {threshold:.3f}, and get no class."
        )
    answers = dict(zip(unlabelled.usable, found, strict=True))
    return [answers.get(row) or Prediction("", {}) for row in range(len(unlabelled.table))]


def abstention_threshold(
    weights: "Stored", stage: int, task: TaskInfo, coverage: float | None
) -> float:
    """Return the probability that a share `coverage` of held-out rows reach, or 0 for None."""
    if coverage is None:
        return 0.0
    if not 0 < coverage <= 1:
        raise InputError(
            f"--coverage {coverage}: must be a share above 0 and at most 1, like 0.95."
        )
    if not task.head:
        raise InputError(f"--coverage: needs a classification head, and {task.name} has none.")
    calibration = weights.calibration(stage, task.head)
    if not calibration:
        raise InputError(
            f"--coverage: needs held-out rows that were scored at stage {stage}, and there are "
            "none. Put a task's file back and run the experiment again, or add a new one."
        )
    return calibration.threshold(coverage)


def class_predictions(
    classes: list[str], probabilities: list[list[float]], threshold: float
) -> list[Prediction]:
    """Return each row's likeliest class, or no class if its probability is below `threshold`."""
    found = []
    for row in probabilities:
        highest = max(row)
        answer = classes[row.index(highest)] if highest >= threshold else ""
        found.append(Prediction(answer, dict(zip(classes, row, strict=True))))
    return found


def _source(rows: Any, reading: dict[str, Any]) -> DataSource:
    """Return a validated `DataSource` for a file or in-memory rows, with the `reading` options."""
    is_file = isinstance(rows, str | PathLike)
    place: Any = {"path": Path(rows).expanduser()} if is_file else {"rows": GivenRows(rows)}
    given = {key: value for key, value in reading.items() if value is not None}
    return Document({}, origin="predict").validate(DataSource, place | given)
