"""`curlora init` and `curlora schema`, which help to write an experiment file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from curlora.cli.options import DataDir


def init(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Labelled tables, in the order to train them.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write.")] = Path("experiment.yaml"),
    model: Annotated[
        str, Option(metavar="M", help="A Hub id or a folder.")
    ] = "distilbert/distilgpt2",
    data_dir: DataDir = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write an experiment file for your own tables, and show what was read."""
    from curlora.api.check import check_experiment
    from curlora.api.init import write_experiment
    from curlora.config import load_experiment
    from curlora.data.inputs import resolve_data_dir
    from curlora.errors import InputError
    from curlora.report.console import stdout
    from curlora.report.preview import print_preview

    console, folder = stdout(), resolve_data_dir(data_dir)
    for notice in write_experiment(files, out, model, folder, overwrite):
        console.print(notice, soft_wrap=True)
    try:
        preview = check_experiment(load_experiment(out), folder, rows=2)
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
    import json

    from curlora.config.schema import json_schema

    print(json.dumps(json_schema(), indent=1))
