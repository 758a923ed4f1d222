"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ExperimentName = Annotated[
    str,
    Argument(
        metavar="EXPERIMENT",
        help="An experiment file, or a preset: demo, quick, standard, paper-gpt2, paper-mistral.",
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
