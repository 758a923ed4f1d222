"""The tables as LaTeX, for a document that loads booktabs and graphicx."""

from curlora.report import summary
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.tables import PLUS_MINUS, Cell, Table, printable

_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a line break, a bare [ or * would be read as that command's argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        PLUS_MINUS: r"$\pm$",
    }
)


def as_latex(report: Report) -> str:
    remarks = [
        "Needs \\usepackage{booktabs,graphicx}.",
        *summary.picks(report),
        *summary.caveats(report),
    ]
    remarks += [f"[{found.code}] {found.message}" for found in report.results.findings]
    preface = "\n".join(f"% {printable(remark)}" for remark in remarks)
    return "\n\n".join([preface, *map(_table, main_tables(report))]) + "\n"


def _table(table: Table) -> str:
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_escaped(f'{table.title}. {table.note}')}}}",
            _SHRINK_TO_FIT + "{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            " & ".join(map(_escaped, table.header)) + r" \\",
            r"\midrule",
            *(" & ".join(map(_cell, row)) + r" \\" for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _cell(cell: Cell) -> str:
    text = _escaped(cell.text)
    if text.startswith("-") and text[1:2].isdigit():
        text = f"$-${text[1:]}"
    return rf"{text} {{\scriptsize {_escaped(cell.detail)}}}" if cell.detail else text


def _escaped(text: str) -> str:
    return printable(text).strip().translate(_ESCAPES)
