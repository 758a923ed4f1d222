"""`curlora check` in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from curlora.analysis.preview import Preview, SplitPreview


def print_preview(console: Console, preview: Preview) -> None:
    splits = [
        (task.name, role, split)
        for task in preview.tasks
        for role, split in (("train", task.train), ("eval", task.eval))
        if split
    ]
    table = Table("task", "split", "rows", "classes", box=box.SIMPLE_HEAD)
    table.columns[2].justify = "right"
    for name, role, split in splits:
        classes = ", ".join(f"{label} {count:,}" for label, count in split.classes.items())
        table.add_row(name, role, f"{split.rows:,}", classes)
    console.print(table)
    for name, role, split in splits:
        if split.first_rows:
            console.print(_rows(f"{name}, {role}", split))

    for text in preview.texts:
        console.print(f"Perplexity: {text.name}, {text.characters:,} characters")
    console.print(f"Model: {preview.model}")
    console.print(f"Methods: {', '.join(preview.methods)}")
    console.print(f"Seeds: {', '.join(map(str, preview.seeds))}")
    console.print(f"Runs: {preview.runs:,}\n")
    for notice in preview.notices:
        console.print(notice)
    for finding in preview.findings:
        console.print(f"[{finding.code}] {finding.message}")
    if not preview.findings:
        console.print("No findings.")


def _rows(title: str, split: SplitPreview) -> Table:
    table = Table("row", "text", "label", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.columns[1].overflow = "fold"
    for row in split.first_rows:
        table.add_row(row.id, "\n".join(map(repr, row.texts)), row.label)
    return table
