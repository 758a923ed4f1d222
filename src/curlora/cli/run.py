"""`curlora run`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from curlora.cli.options import Assignments, DataDir, Device, ExperimentName, Methods, Model, Seeds


def run(
    experiment: ExperimentName,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. By default runs/<experiment>.")
    ] = None,
    model: Model = None,
    methods: Methods = None,
    seeds: Seeds = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    assignments: Assignments = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace work in the folder that was done differently.")
    ] = False,
) -> None:
    """Train the tasks in turn, and report what was learned and forgotten. Resumes if stopped."""
    from curlora.api.running import output_folder, run_experiment
    from curlora.data.inputs import data_folder
    from curlora.experiment import load_experiment
    from curlora.experiment.overrides import parse_assignments
    from curlora.report.console import stdout
    from curlora.report.progress import terminal_progress
    from curlora.report.terminal import print_report

    overrides = parse_assignments(assignments or ())
    loaded = load_experiment(
        experiment, model=model, methods=methods or (), seeds=seeds or (), overrides=overrides
    )
    folder, progress = output_folder(loaded, out), terminal_progress()
    results = run_experiment(loaded, folder, data_folder(data_dir), device, overwrite, progress)
    print_report(stdout(), folder.read())
    progress.say(f"The records, results.json and report.html are in {folder.path}")
    asked = {planned.id for planned in loaded.runs}
    if any(result.status != "done" for result in results.runs if result.id in asked):
        raise Exit(1)
