"""The report in the terminal: the answer, the tables and the findings."""

from collections.abc import Iterator

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from curlora.analysis.findings import grouped
from curlora.records.types import Records
from curlora.report import summary
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.tables import PLUS_MINUS, Cell, Table, printable

_GAP = 2
_LONGEST_HEADING = 16
_EVIDENCE_LINES = 6


def print_report(console: Console, records: Records) -> None:
    show(console, Report(records))


def show(console: Console, report: Report) -> None:
    def say(*parts: str | tuple[str, str], indent: int = 0, style: str = "") -> None:
        text = Text.assemble(*parts, style=style)
        text.plain = printable(text.plain)
        if console.is_terminal:
            console.print(Padding(text, (0, 0, 0, indent), expand=False))
        else:  # One line for each paragraph, so that a search finds any phrase.
            console.print(Text(" " * indent) + text, soft_wrap=True)

    for sentence in summary.picks(report):
        say(sentence)
    for answer in summary.answers(report):
        say((f"{answer.method}: ", "bold"), answer.text)
        console.print()
    say(" ".join(summary.caveats(report)))
    for table in main_tables(report, every_order=False):
        console.print()
        say(table.title, style="bold")
        for columns in _blocks(table, console.width):
            console.print(_drawn(console, table, columns))
        if table.note:
            say(table.note, style="dim")
    for group in grouped(report.results.findings):
        console.print()
        say(f"[{group.code}]", style="bold yellow")
        for line in group.evidence[:_EVIDENCE_LINES]:
            say(line, indent=2)
        if (more := len(group.evidence) - _EVIDENCE_LINES) > 0:
            say(f"And {more} more, in report.html and results.json.", indent=2)
        say(group.remedy, indent=2, style="dim")
    if report.manifest.note:
        console.print()
        say(report.manifest.note)


def _blocks(table: Table, width: int) -> Iterator[list[int]]:
    """The columns in groups that fit, each with the row labels, so that no number is cut."""
    repeated = list(range(table.labels + (table.header[table.labels : 2] == ["majority"])))
    room = width - sum(_width(table, column, width) + _GAP for column in repeated)
    block: list[int] = []
    used = 0
    for column in range(len(repeated), len(table.header)):
        needed = _width(table, column, width)
        if block and used + needed > room:
            yield repeated + block
            block, used = [], 0
        block.append(column)
        used += needed + _GAP
    yield repeated + block


def _width(table: Table, column: int, screen: int) -> int:
    lines = [line for row in table.rows for line in (row[column].text, row[column].detail)]
    widest = max(map(cell_len, lines))
    if column < table.labels:
        return min(max(widest, cell_len(table.header[column])), screen * 2 // 5)
    words = table.header[column].split()
    return max(widest, min(max(map(cell_len, words), default=0), _LONGEST_HEADING))


def _drawn(console: Console, table: Table, columns: list[int]) -> rich.table.Table:
    plus_minus = PLUS_MINUS if PLUS_MINUS.encode(console.encoding, "ignore") else "+-"

    def drawn(cell: Cell) -> Text:
        detail = printable(cell.detail).replace(PLUS_MINUS, plus_minus)
        return Text.assemble(printable(cell.text), (f"\n{detail}" if detail else "", "dim"))

    rule = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    grid = rich.table.Table(box=rule, show_edge=False, padding=(0, _GAP - 1, 0, 0), pad_edge=False)
    for column in columns:
        grid.add_column(
            Text(printable(table.header[column])),
            justify="left" if column < table.labels else "right",
            width=_width(table, column, console.width),
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(drawn(row[column]) for column in columns))
    return grid
