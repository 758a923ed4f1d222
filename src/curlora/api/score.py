"""`curlora.score`: the analysis, for predictions that another framework made."""

from os import PathLike
from pathlib import Path

from curlora.analysis.imported import records_from_table
from curlora.analysis.results import Results
from curlora.api.report import deliver
from curlora.data.readers import read_table
from curlora.errors import InputError
from curlora.report.report import Report
from curlora.store.folder import RunFolder
from curlora.store.writer import write_records


def score(file: str | PathLike[str], out: str | PathLike[str] | None = None) -> Results:
    """Analyse predictions that another framework made.

    Args:
        file: A table of predictions, laid out as docs/diff.md describes.
        out: A folder to write results.json and report.html to, with the records that `gate` reads.
    Returns:
        The same results as for a run of our own.
    """
    return report_on_table(Path(file), out).results


def report_on_table(file: Path, out: str | PathLike[str] | None) -> Report:
    path = file.expanduser()
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Give a table of predictions.")
    records = records_from_table(read_table(path, wanted=("stage", "task", "example")))
    report = Report(records, [] if out is None else [Path(out)])
    deliver(report, out)
    if out is not None:
        write_records(RunFolder(Path(out).expanduser()).imported, records)
    return report
