"""The commands on an experiment: run, add, amend, evaluate, check, init and schema."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from curlora.cli import options
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.runtime import runtime

if TYPE_CHECKING:
    from curlora.config import Experiment
    from curlora.store.folder import RunFolder

_CLUSTER_PANEL = "Several machines"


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
        Option(
            metavar="I/N", help="Only share I of N of the runs.", rich_help_panel=_CLUSTER_PANEL
        ),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="HOST:PORT, auto or local.", rich_help_panel=_CLUSTER_PANEL),
    ] = None,
    cpus_per_run: Annotated[
        int | None, Option(min=1, metavar="N", help="By default 1.", rich_help_panel=_CLUSTER_PANEL)
    ] = None,
    gpus_per_run: Annotated[
        float | None,
        Option(min=0, metavar="N", help="By default 0.", rich_help_panel=_CLUSTER_PANEL),
    ] = None,
) -> None:
    """Train the tasks in turn, and report what was learned and forgotten. Resumes if stopped."""
    from curlora.experiment.api.run import Execution, run_experiment, run_folder
    from curlora.render.console import terminal_progress
    from curlora.store.last_command import recording_outcome

    folder = run_folder(out, experiment, shard)
    progress = terminal_progress()
    with recording_outcome(folder, "experiment"):
        loaded = _load_with_options(experiment, model, methods, seeds, assignments).sharded(shard)
        execution = Execution(device, overwrite, track or (), ray, cpus_per_run, gpus_per_run)
        results = run_experiment(loaded, folder, data_dir, execution, progress)
    asked = {planned.id for planned in loaded.runs}
    _print_report(folder, all(r.status == "done" for r in results.runs if r.id in asked), progress)


def add(
    experiment: Annotated[
        Path, Argument(metavar="EXPERIMENT", help="An experiment file, or a run folder.")
    ],
    files: Annotated[list[Path], Argument(metavar="FILE...", help="The new rows.")],
    head: Annotated[
        str | None,
        Option(metavar="NAME", help="By default that of the last task with its columns."),
    ] = None,
    out: options.Out = None,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
) -> None:
    """Add a file to an experiment as its next task, and train on it. Resumes if stopped."""
    from curlora.experiment.api.add import add_tasks
    from curlora.experiment.api.run import run_folder
    from curlora.render.console import terminal_progress

    progress = terminal_progress()
    if experiment.is_dir():
        out = out or experiment
        experiment = experiment / "experiment.yaml"
        progress.say(f"This adds to {experiment}. Any other copy of it falls behind.")
    folder = run_folder(out, experiment)
    all_done = add_tasks(experiment, files, head, folder, data_dir, device, progress)
    _print_report(folder, all_done, progress)


def amend(
    experiment: Annotated[
        Path, Argument(metavar="EXPERIMENT", help="An experiment file, or a run folder.")
    ],
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Rename a class, or merge it into NEW. Repeatable."),
    ] = None,
    retire: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Never predict it again. Repeatable.")
    ] = None,
    remove: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Take these rows out. Repeatable.")
    ] = None,
    other_labels: Annotated[
        bool,
        Option("--other-labels", help="With --remove: take out the texts' other labels instead."),
    ] = False,
    drop_text: Annotated[
        bool, Option("--drop-text", help="Delete all stored text, and keep the weights.")
    ] = False,
    head: Annotated[
        str | None, Option(metavar="NAME", help="Which classifier, if there are several.")
    ] = None,
    out: options.Out = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Delete the runs that cannot be amended exactly.")
    ] = False,
    model: options.MovedModel = None,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
) -> None:
    """Correct a trained classifier's classes or rows, without its old files."""
    from curlora.experiment.api.amend import amend as amend_classifier
    from curlora.experiment.api.amend import find_folder
    from curlora.render.console import stdout, terminal_progress

    amendment = amend_classifier(
        experiment,
        rename=rename or (),
        retire=retire or (),
        remove=remove or (),
        other_labels=other_labels,
        drop_text=drop_text,
        head=head,
        out=out,
        overwrite=overwrite,
        model=model,
        data_dir=data_dir,
        device=device,
    )
    for sentence in amendment.sentences():
        stdout().print(sentence, soft_wrap=True)
    folder, _ = find_folder(experiment.expanduser(), out)
    stale = " Earlier exports are unchanged, so export again." if amendment.head else ""
    terminal_progress().say(f"The report in {folder.path} is up to date.{stale}")


def evaluate(
    experiment: options.ExperimentName,
    checkpoints: Annotated[
        list[str],
        Argument(
            metavar="CHECKPOINT...", help="Models or adapters in order, or a Trainer's folder."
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
    from curlora.config.overrides import parse_assignments
    from curlora.experiment.api.evaluate import checkpoints_folder
    from curlora.experiment.api.evaluate import evaluate as run_evaluation
    from curlora.render.console import terminal_progress
    from curlora.store.last_command import recording_outcome

    folder = checkpoints_folder(out, experiment)
    progress = terminal_progress()
    with recording_outcome(folder, "experiment"):
        results = run_evaluation(
            experiment,
            checkpoints,
            folder.path,
            model=model,
            data_dir=data_dir,
            device=device,
            overrides=parse_assignments(assignments or ()),
            overwrite=overwrite,
        )
    _print_report(folder, all(run.status == "done" for run in results.runs), progress)


def check(
    experiment: options.ExperimentName,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    rows: Annotated[int, Option(min=0, metavar="N", help="Show each split's first rows.")] = 0,
    download: Annotated[
        bool, Option("--download", help="Also fetch the weights, for machines that are offline.")
    ] = False,
    model: options.Model = None,
    methods: options.Methods = None,
    seeds: options.Seeds = None,
    data_dir: options.DataDir = None,
    assignments: options.Assignments = None,
) -> None:
    """Validate an experiment, show its data as read, and try any method of your own."""
    from curlora.experiment.api.check import check_experiment
    from curlora.experiment.report.preview import print_preview
    from curlora.render.console import stdout

    loaded = _load_with_options(experiment, model, methods, seeds, assignments)
    preview = check_experiment(loaded, data_dir, rows, download)
    if as_json:
        print(json.dumps(preview.model_dump(mode="json"), indent=1))
    else:
        print_preview(stdout(), preview)


def init(
    context: Context,
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Files or folders, in the order to train them."),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write.")] = Path("experiment.yaml"),
    model: Annotated[
        str, Option(metavar="M", help="A Hub id or a folder. For chats, a small chat model.")
    ] = "distilbert/distilgpt2",
    data_dir: options.DataDir = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write an experiment file for your own tables, and show what was read."""
    from curlora.config import load_experiment
    from curlora.experiment.api.check import check_experiment
    from curlora.experiment.api.init import write_experiment
    from curlora.experiment.report.preview import print_preview
    from curlora.render.console import stdout

    console = stdout()
    source = context.get_parameter_source("model")
    chosen = model if source and source.name != "DEFAULT" else None
    for notice in write_experiment(files, out, chosen, data_dir, overwrite):
        console.print(notice, soft_wrap=True)
    try:
        preview = check_experiment(load_experiment(out), data_dir, rows=2)
    except InputError as error:
        raise InputError(
            f"{error}\nWrote {out}. Edit it, then run `curlora check {out}`."
        ) from None
    print_preview(console, preview)
    console.print(
        f"\nWrote {out}. Check its columns, then run `curlora run {out}`.", soft_wrap=True
    )


def schema() -> None:
    """Print the JSON Schema of an experiment file, for editors."""
    from curlora.config.schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def _load_with_options(
    source: str, model: str | None, methods: Any, seeds: Any, assignments: list[str] | None
) -> "Experiment":
    """Load an experiment file or preset, and apply `--model`, `--method`, `--seed` and `--set`."""
    from curlora.config import load_experiment
    from curlora.config.overrides import parse_assignments

    overrides = parse_assignments(assignments or ())
    return load_experiment(
        source, model=model, methods=methods or (), seeds=seeds or (), overrides=overrides
    )


def _print_report(folder: "RunFolder", all_done: bool, progress: Progress) -> None:
    """Print the run folder's report on rank 0, and exit with code 1 unless `all_done`."""
    from curlora.experiment.report.report import Report
    from curlora.experiment.report.terminal import show
    from curlora.render.console import stdout

    if runtime().rank:
        return
    show(stdout(), Report(folder.read(), [folder.path]))
    progress.say(f"The records, results.json and report.html are in {folder.path}")
    if not all_done:
        raise Exit(1)
