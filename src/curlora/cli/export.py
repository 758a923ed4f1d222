"""`curlora export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from curlora.cli import options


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
    from curlora.api.export import export_model

    print(
        export_model(
            folder,
            out,
            format=form,
            task=task,
            head=head,
            method=method,
            seed=seed,
            order=order,
            stage=stage,
            model=model,
        )
    )
