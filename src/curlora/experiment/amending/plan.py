"""Work out what an amendment does, and refuse it if that cannot be done exactly."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from curlora.data.amendments import Amendment, amend_task, amended_classes, retired_classes
from curlora.data.examples import TaskData
from curlora.errors import InputError
from curlora.experiment.amending.classes import Classes
from curlora.experiment.amending.removal import Removal, RowFinder
from curlora.findings.wording import join_words
from curlora.store.manifest import Manifest
from curlora.store.run_records import RunInfo


@dataclass(frozen=True)
class Request:
    """What the user asked for. `curlora.amend` explains the fields."""

    rename: Mapping[str, str] | Sequence[str]
    retire: Sequence[str]
    remove: Sequence[Path]
    other_labels: bool
    drop_text: bool

    @property
    def changes_classifier(self) -> bool:
        """Whether it asks for more than to drop text."""
        return bool(self.rename or self.retire or self.remove)


@dataclass(frozen=True)
class Plan:
    """An amendment that has been checked.

    Args:
        amendment: What the folder will record.
        removal: The rows to take out.
        needs_scoring: Whether the new predictions cannot be worked out from the stored ones.
    """

    amendment: Amendment
    removal: Removal
    needs_scoring: bool = False

    @property
    def needs_sums(self) -> bool:
        """Whether the head must be solved again, which only `ridge` can do."""
        return bool(self.amendment.merged or self.removal.learned)

    def inexact_runs(self, runs: Sequence[RunInfo]) -> list[RunInfo]:
        """Return the runs that cannot be amended exactly."""
        return [run for run in runs if self.needs_sums and not run.is_ridge]

    def refuse_continued_head(self, runs: Sequence[RunInfo]) -> None:
        """Raise `InputError` if a saved classifier's head would have to be solved again."""
        continued = {stage.identity.get("classifier") for run in runs for stage in run.stages}
        if self.needs_sums and self.amendment.head in continued:
            raise InputError(
                "It goes on from a classifier that was trained elsewhere, whose classes can only "
                "be renamed or retired. To start afresh, set `model.new_head: true`. Nothing was "
                "changed."
            )

    def why_inexact(self, runs: Sequence[RunInfo]) -> str:
        """Return a sentence that says why these runs cannot be amended."""
        methods = join_words(list(dict.fromkeys(run.method for run in runs)))
        what = "take rows out" if self.removal.learned else "merge classes"
        return (
            f"{methods} cannot {what} exactly: training has mixed all rows into the weights, and "
            "only `ridge` keeps sums that can be added to and subtracted from."
        )


def plan_text_only(manifest: Manifest) -> Plan:
    """Return the plan of an amendment that only drops the folder's text."""
    tasks = [task.name for task in manifest.tasks]
    today = date.today().isoformat()
    return Plan(Amendment(date=today, head=None, tasks=tasks, drops_text=True), Removal())


def plan_amendment(
    request: Request, head: str, tasks: Sequence[TaskData], manifest: Manifest
) -> Plan:
    """Check a request against a classifier, and return what it would do.

    Args:
        request: What the user asked for.
        head: The classifier's head.
        tasks: That head's tasks, as they were read, oldest first.
        manifest: The run folder's manifest.
    """
    classes = _classes_of(head, tasks, manifest.amendments)
    if isinstance(request.rename, Mapping):
        renamed = classes.renamed(request.rename.items())
    else:
        renamed = classes.renamed(map(classes.split_rename, request.rename))
    removal = Removal()
    if request.remove:
        finder = RowFinder(tasks, {info.name: info for info in manifest.tasks}, manifest.amendments)
        removal = finder.removal(request.remove, request.other_labels)
    removed = Counter(row.label for rows in removal.learned.values() for row in rows)
    amendment = Amendment(
        date=date.today().isoformat(),
        head=head,
        tasks=[data.name for data in tasks],
        removed=removal.texts,
        training_rows=removed.total(),
        held_out_rows=removal.held_out,
        emptied=[name for name in removed if removed[name] == classes.rows[name]],
        renamed=renamed,
        merged=classes.merged(renamed),
        retired=classes.to_retire(request.retire, renamed),
        drops_text=request.drop_text,
    )
    retired = retired_classes(head, [*manifest.amendments, amendment])
    if len(set(amended_classes(classes.rows, [amendment])) - retired) < 2:
        raise InputError(
            "That would leave fewer than two classes to predict. Add the new classes first. "
            "Nothing was changed."
        )
    brings_back = bool(renamed.keys() & classes.retired)
    return Plan(amendment, removal, bool(amendment.merged or removed or brings_back))


def _classes_of(head: str, tasks: Sequence[TaskData], amendments: Sequence[Amendment]) -> Classes:
    """Return a head's classes, after the amendments so far."""
    trained = [amend_task(data, amendments) for data in tasks if not data.task.watch]
    names = list(dict.fromkeys(name for data in trained for name in data.classes))
    rows: Counter[str] = Counter()
    for data in trained:
        rows.update(data.train.counts)
    return Classes(names, retired_classes(head, amendments), rows)
