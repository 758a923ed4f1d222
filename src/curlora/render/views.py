"""Print a report in the format that was asked for, or save it, whichever feature made it."""

import csv
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console

from curlora.errors import InputError
from curlora.render.charts import Figure
from curlora.render.console import stdout
from curlora.render.escaping import escape_formula, printable
from curlora.stats.run_results import FolderResults
from curlora.store.files import write_atomically, write_json
from curlora.store.folder import RunFolder
from curlora.store.ownership import claim


@dataclass(frozen=True)
class Views:
    """One report's results, and a function that draws it in each format.

    Args:
        results: What results.json holds.
        text: Prints the report. Like `markdown` and `latex`, it is given the value of `--spread`.
        markdown: Returns the report as Markdown.
        latex: Returns the report's tables as LaTeX.
        csv: Returns the report's numbers as CSV.
        html: Returns the contents of report.html.
        figures: Returns the figures that report.html has.
    """

    results: FolderResults
    text: Callable[[Console, str], None]
    markdown: Callable[[str], str]
    latex: Callable[[str], str]
    csv: Callable[[], str]
    html: Callable[[], str]
    figures: Callable[[], list[Figure]]

    def print(self, format_name: str, spread: str = "interval") -> None:
        """Print the report to stdout.

        Args:
            format_name: "text", "markdown", "csv", "latex" or "json".
            spread: "interval", or "sd" for tables with the standard deviation over seeds.
        """
        if spread == "sd" and format_name in ("csv", "json"):
            raise InputError(
                f"--spread has no effect on {format_name}. Use text, markdown or latex."
            )
        console = stdout()  # This also makes stdout escape what its encoding lacks.
        if format_name == "text":
            self.text(console, spread)
            return
        # Redirected output is a file, which must not depend on the machine's code page.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8")
        if format_name == "json":
            sys.stdout.write(self.results.model_dump_json(indent=1) + "\n")
        elif format_name == "csv":
            sys.stdout.write(self.csv())
        elif format_name == "latex":
            sys.stdout.write(self.latex(spread))
        else:
            sys.stdout.write(self.markdown(spread))

    def save(self, folder: RunFolder) -> None:
        """Write results.json and report.html into a folder.

        Raise `InputError` if that would overwrite files that curlora did not write.
        """
        results_file, page = folder.report_files
        claim(folder, [results_file, page])
        write_json(results_file, self.results)
        write_atomically(page, self.html())


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return rows as CSV text, escaping any cell that a spreadsheet would run as a formula."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for row in rows:
        writer.writerow(map(_csv_cell, row))
    return output.getvalue()


def _csv_cell(value: object) -> object:
    """Return a string on one line and escaped against formulas, and any other value unchanged."""
    return escape_formula(printable(value).strip()) if isinstance(value, str) else value
