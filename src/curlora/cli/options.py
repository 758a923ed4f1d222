"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ExperimentName = Annotated[
    str,
    Argument(
        metavar="EXPERIMENT",
        help="An experiment file, or a preset: demo, quick, standard, paper-gpt2, paper-mistral, "
        "banking77, clinc150.",
    ),
]
Model = Annotated[
    str | None, Option(metavar="M", help="A Hub id or a folder, in place of the experiment's.")
]
Methods = Annotated[
    list[str] | None,
    Option("--method", metavar="M", help="Only this method, like lora or curlora-8. Repeatable."),
]
Seeds = Annotated[list[int] | None, Option("--seed", metavar="N", help="A seed. Repeatable.")]
DataDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Read built-in data sets from here, not the Hub. CURLORA_DATA_DIR does the same.",
    ),
]
Device = Annotated[str, Option(metavar="D", help="auto (CUDA, else the CPU), cpu, cuda:1, ...")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, like training.epochs=1. Repeatable."),
]

Folder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
TaskName = Annotated[
    str | None, Option("--task", metavar="T", help="A task or a head. By default the last trained.")
]
OneMethod = Annotated[
    str | None,
    Option("--method", metavar="M", help="By default the only one besides the controls."),
]
OneSeed = Annotated[int | None, Option("--seed", metavar="N", help="By default the first.")]
OneOrder = Annotated[int | None, Option("--order", metavar="N", help="The task order, from 0.")]
StageName = Annotated[
    str | None,
    Option("--stage", metavar="S", help="After this task, or this many. By default the last."),
]
MovedModel = Annotated[
    str | None, Option("--model", metavar="M", help="Where the base model is, if it has moved.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder. By default one under runs/.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace work in the folder that was done differently.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
