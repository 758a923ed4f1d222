"""`curlora report`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from curlora.errors import StorageError

Format = Annotated[
    Literal["text", "markdown", "csv", "latex", "json"], Option("--format", help="What to print.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write results.json and report.html here.")]


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="One or more run folders.")],
    format_name: Format = "text",
    out: Out = None,
) -> None:
    """Rebuild a run folder's report from its records, or compare several folders."""
    from curlora.api.report import deliver, report_on, save
    from curlora.report.formats import print_in_format

    built = report_on(folders)
    own = folders[0].expanduser() if len(folders) == 1 else None
    if own and (out is None or out.resolve() == own.resolve()):
        try:
            save(built, own)
            where = f"results.json and report.html are in {own}"
        except StorageError:
            where = f"{own} cannot be written, so its report.html was not rebuilt. Use --out DIR."
    else:
        deliver(built, out)
        where = where_to_look(out)
    print_in_format(format_name, built)
    print(where, file=sys.stderr)


def where_to_look(out: Path | None) -> str:
    return f"results.json and report.html are in {out}" if out else "--out DIR writes report.html."
