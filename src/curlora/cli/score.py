"""`curlora score`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from curlora.cli.report import Format, Out, where_to_look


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
) -> None:
    """Analyse predictions that another framework made."""
    from curlora.api.report import deliver
    from curlora.api.score import report_on_table
    from curlora.report.formats import print_in_format

    built = report_on_table(file)
    deliver(built, out)
    print_in_format(format_name, built)
    print(where_to_look(out), file=sys.stderr)
