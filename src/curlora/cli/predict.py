"""`curlora predict`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from curlora.cli import options


def predict(
    folder: options.Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="A table with the task's text columns.")],
    task: options.TaskName = None,
    method: options.OneMethod = None,
    seed: options.OneSeed = None,
    order: options.OneOrder = None,
    stage: options.StageName = None,
    form: Annotated[Literal["csv", "jsonl"], Option("--format", help="What to print.")] = "csv",
    model: options.MovedModel = None,
    device: options.Device = "auto",
) -> None:
    """Label new rows with what a run trained, and print each one's probabilities."""
    from curlora.api import predict as api
    from curlora.report.spreadsheet import print_predictions

    rows = api.predict(
        folder,
        file,
        task=task,
        method=method,
        seed=seed,
        order=order,
        stage=stage,
        model=model,
        device=device,
        progress=True,
    )
    print_predictions([(row.prediction, row.probabilities) for row in rows], form)
