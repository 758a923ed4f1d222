"""`curlora evaluate`."""

from typing import Annotated

from typer import Argument

from curlora.cli import options
from curlora.cli.run import finish


def evaluate(
    experiment: options.ExperimentName,
    checkpoints: Annotated[
        list[str],
        Argument(
            metavar="CHECKPOINT...", help="Models or PEFT adapters, in the order of training."
        ),
    ],
    out: options.Out = None,
    model: options.Model = None,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Report what a series of checkpoints that were trained elsewhere learned and forgot."""
    from curlora.api.evaluate import evaluate_series, open_evaluation
    from curlora.config.overrides import parse_assignments
    from curlora.data.inputs import resolve_data_dir
    from curlora.report.console import terminal_progress

    loaded, folder = open_evaluation(experiment, out, model, parse_assignments(assignments or ()))
    progress, data = terminal_progress(), resolve_data_dir(data_dir)
    results = evaluate_series(loaded, checkpoints, folder, data, device, overwrite, progress)
    finish(folder, all(run.status == "done" for run in results.runs), progress)
