"""The paper's table, in the terminal."""

from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table

from curlora.analysis.results import RunResult, run_result
from curlora.records.types import Records


def print_report(console: Console, records: Records) -> None:
    manifest = records.manifest
    methods: dict[str, list[RunResult]] = {}
    for run in records.runs:
        methods.setdefault(run.info.method, []).append(run_result(manifest, run))
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("")
    for name in ("majority", *methods):
        table.add_column(name, justify="right")

    def mean(values: list[float | None], digits: int) -> str:
        known = [value for value in values if value is not None]
        return f"{fmean(known):.{digits}f}" if known else "-"

    def perplexity_row(label: str, stage: int) -> None:
        series = [[run.perplexity for run in runs if run.perplexity] for runs in methods.values()]
        values = [[[p.initial, *p.after_task][stage] for p in runs] for runs in series]
        if manifest.texts:
            table.add_row(label, "", *(mean(column, 2) for column in values))

    perplexity_row("initial perplexity", 0)
    for i, trained in enumerate(manifest.tasks):
        for j in (i, *range(i)):
            task = manifest.tasks[j]
            majority = max(task.eval.classes.values()) / task.eval.rows
            cells = (mean([run.scores[i][j] for run in runs], 3) for runs in methods.values())
            table.add_row(f"{task.name} after {trained.name}", f"{majority:.3f}", *cells)
    perplexity_row("final perplexity", -1)
    console.print(table)
    if manifest.note:
        console.print(manifest.note)
