"""The commands that work on finished results: report, score, gate, predict and export."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import curlora
from curlora.cli import options
from curlora.errors import InputError, StorageError

Format = Annotated[
    Literal["text", "markdown", "csv", "latex", "json"], Option("--format", help="What to print.")
]
Spread = Annotated[
    Literal["interval", "sd"],
    Option(help="In printed tables: the 95% interval, or the standard deviation over seeds."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write results.json and report.html here.")]


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="One or more run folders.")],
    format_name: Annotated[
        Literal["text", "markdown", "csv", "latex", "json", "svg", "pdf"],
        Option("--format", help="What to print. svg and pdf save each chart in --out instead."),
    ] = "text",
    out: Out = None,
    spread: Spread = "interval",
) -> None:
    """Rebuild a run folder's report from its records, or compare several folders."""
    from curlora.results import report_on, save_elsewhere
    from curlora.store.folder import RunFolder

    if format_name == "svg" or format_name == "pdf":
        if out is None:
            raise InputError(
                f"--format {format_name} writes a file for each chart. Give --out DIR."
            )
        if spread == "sd":
            raise InputError("--spread has no effect on charts, which show intervals. Remove it.")
        print(*curlora.save_charts(*folders, out=out, format=format_name), sep="\n")
        return
    views = report_on(folders)
    folder = folders[0].expanduser() if len(folders) == 1 else None
    if folder and (out is None or out.resolve() == folder.resolve()):
        try:
            views.save(RunFolder(folder))
            where = f"results.json and report.html are in {folder}"
        except StorageError:
            where = (
                f"{folder} cannot be written, so its report.html was not rebuilt. Use --out DIR."
            )
    else:
        if out:
            save_elsewhere(views, out)
        where = _where_to_look(out)
    views.print(format_name, spread)
    print(where, file=sys.stderr)


def score(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A table with the columns method, seed, order, stage, task, example, prediction "
            "and gold.",
        ),
    ],
    format_name: Format = "text",
    out: Out = None,
    spread: Spread = "interval",
) -> None:
    """Analyse predictions that another framework made."""
    from curlora.experiment.api.score import report_on_table
    from curlora.experiment.report.formats import views_of

    views_of(report_on_table(file, out)).print(format_name, spread)
    print(_where_to_look(out), file=sys.stderr)


def gate(
    folder: options.Folder,
    max_drop: Annotated[
        float | None, Option(metavar="X", help="The most that any one task's score may fall.")
    ] = None,
    max_perplexity_ratio: Annotated[
        float | None, Option(metavar="X", help="The most that perplexity may grow, as a factor.")
    ] = None,
    min_scores: Annotated[
        list[str] | None,
        Option(
            "--min-score", metavar="TASK=X", help="The least that a task may score. Repeatable."
        ),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="DIR|STAGE", help="The baseline: a run folder, or a stage.")
    ] = None,
    method: options.OneMethod = None,
    seed: Annotated[int | None, Option(metavar="N", help="By default all.")] = None,
    order: options.OneOrder = None,
    stage: options.StageName = None,
    max_class_drop: Annotated[
        float | None, Option(metavar="X", help="The most that any one class's recall may fall.")
    ] = None,
    max_drift: Annotated[
        float | None, Option(metavar="X", help="After `diff`: the most drift, in nats.")
    ] = None,
    every_run: Annotated[
        bool, Option("--every-run", help="Every run must pass, not only the one exported.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """A release gate: exit with 3 if a limit is broken, or cannot be shown to hold."""
    from curlora.gating.terminal import print_verdict
    from curlora.render.console import stdout

    verdict = curlora.gate(
        folder,
        max_drop=max_drop,
        max_perplexity_ratio=max_perplexity_ratio,
        min_scores=_parse_min_scores(min_scores or []),
        against=against,
        method=method,
        seed=seed,
        order=order,
        stage=stage,
        max_class_drop=max_class_drop,
        max_drift=max_drift,
        every_run=every_run,
    )
    if as_json:
        print(json.dumps(verdict.as_json(), indent=1))
    else:
        print_verdict(stdout(), verdict)
    if not verdict.passed:
        raise Exit(3)


def _file_reading_option(metavar: str | None, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Reading the file")


def predict(
    folder: options.Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="A table with the task's text columns.")],
    coverage: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Abstain below the threshold that keeps this share of held-out rows.",
        ),
    ] = None,
    task: options.TaskName = None,
    method: options.OneMethod = None,
    seed: options.OneSeed = None,
    order: options.OneOrder = None,
    stage: options.StageName = None,
    form: Annotated[Literal["csv", "jsonl"], Option("--format", help="What to print.")] = "csv",
    model: options.MovedModel = None,
    device: options.Device = "auto",
    encoding: Annotated[
        str | None, _file_reading_option("E", "The file's encoding, like cp1254.")
    ] = None,
    separator: Annotated[str | None, _file_reading_option("C", "What separates the cells.")] = None,
    quotes: Annotated[
        bool | None, _file_reading_option(None, "Whether quotes enclose cells.")
    ] = None,
    header: Annotated[
        int | None, _file_reading_option("N", "The line with the column names.")
    ] = None,
    columns: Annotated[
        str | None, _file_reading_option("A,B", "Names, if there is no header.")
    ] = None,
    sheet: Annotated[str | None, _file_reading_option("NAME", "Which sheet of a workbook.")] = None,
    split: Annotated[str | None, _file_reading_option("NAME", "Which split of a data set.")] = None,
) -> None:
    """Label new rows with what a run trained, and print each one's probabilities."""
    from curlora.render.console import print_predictions

    selection: dict[str, Any] = {"method": method, "seed": seed, "order": order, "stage": stage}
    file_settings: dict[str, Any] = {
        "encoding": encoding,
        "separator": separator,
        "quotes": quotes,
        "header": header,
        "columns": columns.split(",") if columns else columns,
        "sheet": sheet,
        "split": split,
    }
    rows = curlora.predict(
        folder,
        file,
        coverage=coverage,
        task=task,
        model=model,
        device=device,
        progress=True,
        **selection,
        **file_settings,
    )
    print_predictions([(row.prediction, row.probabilities) for row in rows], form)


def export(
    folder: options.Folder,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder. By default one in DIR/exports.")
    ] = None,
    form: Annotated[
        Literal["peft", "lora", "merged"],
        Option("--format", help="A PEFT adapter, a plain LoRA adapter, or a whole model."),
    ] = "peft",
    task: options.TaskName = None,
    head: Annotated[bool, Option(help="A classifier for the task, or the language model.")] = True,
    method: options.OneMethod = None,
    seed: options.OneSeed = None,
    order: options.OneOrder = None,
    stage: options.StageName = None,
    model: options.MovedModel = None,
) -> None:
    """Write what a run trained for PEFT or Transformers to load, and print where."""
    selection: dict[str, Any] = {"method": method, "seed": seed, "order": order, "stage": stage}
    print(
        curlora.export_model(
            folder, out, format=form, task=task, head=head, model=model, **selection
        )
    )


def _where_to_look(out: Path | None) -> str:
    """Return a line that says where the report was written or, without `out`, how to write it."""
    return f"results.json and report.html are in {out}" if out else "--out DIR writes report.html."


def _parse_min_scores(assignments: list[str]) -> dict[str, float]:
    """Parse the `TASK=X` arguments of `--min-score` into a minimum score for each task."""
    scores = {}
    for assignment in assignments:
        task, _, value = assignment.rpartition("=")
        try:
            minimum = float(value if task else "")
        except ValueError:
            raise InputError(f"--min-score {assignment}: write it as TASK=0.8.") from None
        if task in scores:
            raise InputError(f"--min-score: {task} is given twice. Give it once.")
        scores[task] = minimum
    return scores
