"""A report on stdout, in the format that was asked for."""

import io
import sys
from collections.abc import Callable

from curlora.report.console import stdout
from curlora.report.latex import as_latex
from curlora.report.markdown import as_markdown
from curlora.report.report import Report
from curlora.report.spreadsheet import as_csv
from curlora.report.terminal import show

_WRITERS: dict[str, Callable[[Report], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "json": lambda report: report.results.model_dump_json(indent=1) + "\n",
}


def print_as(format_name: str, report: Report) -> None:
    console = stdout()
    if format_name == "text":
        show(console, report)
        return
    # Redirected, this is a file, and must not depend on the machine's code page.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(_WRITERS[format_name](report))
