"""`curlora.score`: the analysis, for predictions that another framework made."""

from os import PathLike
from pathlib import Path

from curlora.data.readers import read_table
from curlora.errors import InputError
from curlora.experiment.analysis.imported import records_from_table
from curlora.experiment.analysis.results import Results
from curlora.experiment.report.formats import views_of
from curlora.experiment.report.report import Report
from curlora.store.destinations import made_for, require_usable
from curlora.store.folder import RunFolder
from curlora.store.last_command import recording_outcome
from curlora.store.manifest import Records
from curlora.store.ownership import locked
from curlora.store.writer import write_records


def score(file: str | PathLike[str], out: str | PathLike[str] | None = None) -> Results:
    """Compute learning and forgetting metrics from predictions that another framework made.

    Args:
        file: A table of predictions, laid out as docs/evaluate.md describes.
        out: A folder to write results.json and report.html to, with the records that `gate` reads.
    Returns:
        The same results as for a run of our own.
    """
    return report_on_table(Path(file), out).results


def report_on_table(file: Path, out: str | PathLike[str] | None) -> Report:
    """Return the report for a file of predictions, and save it with its records in any `out`."""
    if out is None:
        return Report(_read(file))
    folder = RunFolder(Path(out).expanduser())
    with recording_outcome(folder.imported, "score"):
        records = _read(file)
        require_usable(folder, "score", [str(file)])
        records.manifest.made_for = made_for(folder, [str(file)])
        report = Report(records, [Path(out)])
        with locked(folder.imported):
            write_records(folder.imported, records)
            views_of(report).save(folder)
    return report


def _read(file: Path) -> Records:
    """Read a file of predictions as run records. Raise `InputError` if there is no such file."""
    path = file.expanduser()
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Give a table of predictions.")
    return records_from_table(read_table(path, wanted=("stage", "task", "example")))
