"""`curlora run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from curlora.cli import options
from curlora.progress import Progress

if TYPE_CHECKING:
    from curlora.store.folder import RunFolder

_CLUSTER = "Several machines"


def run(
    experiment: options.ExperimentName,
    out: options.Out = None,
    model: options.Model = None,
    methods: options.Methods = None,
    seeds: options.Seeds = None,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    overwrite: options.Overwrite = False,
    track: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also log to tensorboard, wandb, mlflow, ...")
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Only share I of N of the runs.", rich_help_panel=_CLUSTER),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="HOST:PORT, auto or local.", rich_help_panel=_CLUSTER),
    ] = None,
    cpus_per_run: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 1.", rich_help_panel=_CLUSTER)
    ] = None,
    gpus_per_run: Annotated[
        float | None, Option(min=0, metavar="N", help="By default 0.", rich_help_panel=_CLUSTER)
    ] = None,
) -> None:
    """Train the tasks in turn, and report what was learned and forgotten. Resumes if stopped."""
    from curlora.api.prepare import output_folder
    from curlora.api.run import Execution, run_experiment
    from curlora.config import load_experiment
    from curlora.config.overrides import parse_assignments
    from curlora.data.inputs import resolve_data_dir
    from curlora.report.console import terminal_progress

    overrides = parse_assignments(assignments or ())
    loaded = load_experiment(
        experiment, model=model, methods=methods or (), seeds=seeds or (), overrides=overrides
    ).sharded(shard)
    how = Execution(device, overwrite, track or (), ray, cpus_per_run, gpus_per_run)
    folder, progress = output_folder(out, loaded.name), terminal_progress()
    results = run_experiment(loaded, folder, resolve_data_dir(data_dir), how, progress)
    asked = {planned.id for planned in loaded.runs}
    finish(folder, all(r.status == "done" for r in results.runs if r.id in asked), progress)


def finish(folder: "RunFolder", all_done: bool, progress: Progress) -> None:
    from curlora.report.console import stdout
    from curlora.report.terminal import print_report

    print_report(stdout(), folder.read())
    progress.say(f"The records, results.json and report.html are in {folder.path}")
    if not all_done:
        raise Exit(1)
