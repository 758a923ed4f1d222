"""Match the rows of `--remove` with those that a classifier learned, or refuse them by line."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from curlora.data.amendments import Amendment, RemovedText, amend_task, amended_labels
from curlora.data.cells import label_key
from curlora.data.examples import Example, Split, TaskData
from curlora.errors import InputError
from curlora.experiment.amending.removal_files import read_rows_to_remove
from curlora.findings.wording import format_count
from curlora.names import format_names
from curlora.store.manifest import TaskInfo

_LINES_SHOWN = 10


@dataclass(frozen=True, eq=False)
class _Copy:
    """One occurrence of a text in a task.

    Args:
        task: The task's name.
        is_learned: Whether it is a training row, and not a held-out one.
        label: Its class now, or None if the folder does not record that.
        first_label: Its class as it was written in its file.
        row: The row itself, if its file is still there.
        exact_hash: Tells it from other spellings of its text.
    """

    task: str
    is_learned: bool
    label: str | None
    first_label: str | None
    row: Example | None = None
    exact_hash: bytes = b""

    def has_label(self, label: str) -> bool:
        """Return whether it is of the class `label`, by that class's present name or its first."""
        names = filter(None, (self.label, self.first_label))
        return label_key(label) in map(label_key, names)


@dataclass
class Removal:
    """What is to be taken out of a classifier.

    Args:
        texts: What the amendment records.
        learned: The training rows, by task, with the class that each has now.
        held_out: How many held-out rows go with them.
        notices: What to tell the user.
    """

    texts: list[RemovedText] = field(default_factory=list)
    learned: dict[str, list[Example]] = field(default_factory=dict)
    held_out: int = 0
    notices: list[str] = field(default_factory=list)


class RowFinder:
    """Finds rows among those of one head's tasks, by their texts' hashes.

    Args:
        tasks: The head's tasks, as they were read, oldest first.
        infos: The manifest's record of each task, by name.
        amendments: The folder's amendments so far.
    """

    def __init__(
        self, tasks: Sequence[TaskData], infos: dict[str, TaskInfo], amendments: Sequence[Amendment]
    ) -> None:
        self._tasks = tasks
        self._infos = infos
        self._present = {name for data in tasks for name in amend_task(data, amendments).classes}
        self._copies: dict[bytes, list[_Copy]] = defaultdict(list)
        for data in tasks:
            for split in (data.train, data.eval, data.dev):
                if split:
                    self._index(data, split, amendments)
        self._taken: dict[_Copy, Example] = {}

    def _index(self, data: TaskData, split: Split, amendments: Sequence[Amendment]) -> None:
        """Note each row of a split that has not been removed already."""
        is_learned = split is data.train
        labels = amended_labels(split, data.name, amendments, is_learned)
        for index, text_hash in enumerate(split.text_hashes):
            if not labels:
                self._copies[text_hash].append(_Copy(data.name, is_learned, None, None))
            elif labels[index]:
                row = split.examples[index] if split.examples else None
                # A name that has passed to another class no longer means this one.
                first = None if split.labels[index] in self._present else split.labels[index]
                exact = split.exact_hashes[index]
                found = _Copy(data.name, is_learned, labels[index], first, row, exact)
                self._copies[text_hash].append(found)

    def removal(self, files: Sequence[Path], other_labels: bool) -> Removal:
        """Return what the files ask to remove, or raise `InputError` if any row cannot be.

        Args:
            files: Rows with their labels, or texts alone to be removed whatever their labels.
            other_labels: Remove the files' texts where they have any label but the one given.
        """
        removal = Removal()
        trained = [self._infos[data.name] for data in self._tasks if not data.task.watch]
        names = {name for info in trained for name in (info.amended or info).classes}
        names |= {name for info in trained for name in info.classes}
        rows: list[Example] = []
        for file in files:
            parsed = read_rows_to_remove(file, trained, names)
            rows += parsed.split(parsed.usable).examples
            removal.notices += parsed.notices
        spelled = {(row.text_hash, row.exact_hash): row for row in rows}
        if other_labels:
            self._take_other_labels(rows)
        else:
            self._take_listed(rows, removal.notices)
        for copy, row in self._taken.items():
            if copy.is_learned:
                assert copy.label
                as_learned = copy.row or spelled.get((row.text_hash, copy.exact_hash), row)
                example = replace(as_learned, label=copy.label, where=row.where)
                removal.learned.setdefault(copy.task, []).append(example)
            else:
                removal.held_out += 1
        removal.texts = list(self._records())
        return removal

    def _refuse_unknowable(self, row: Example) -> None:
        """Raise `InputError` if a task whose rows the folder does not list may have a row."""
        tasks = [copy.task for copy in self._copies[row.text_hash] if copy.label is None]
        tasks += [data.name for data in self._tasks if data.train and not data.train.text_hashes]
        if tasks:
            raise InputError(
                f"{row.where}: it cannot be known whether {tasks[0]} learned this row, since an "
                "earlier version trained it and its file is gone or changed. Put that file back, "
                "or --retire the class. Nothing was changed."
            )

    def _take_listed(self, rows: Sequence[Example], notices: list[str]) -> None:
        """Take a training row for each of `rows`, and all the held-out rows that equal it."""
        listed: Counter[tuple[bytes, str]] = Counter()
        refused = []
        for row in rows:
            copies = self._matching(row)
            listed[row.text_hash, row.label] += 1
            is_too_often = bool(row.label) and listed[row.text_hash, row.label] > len(copies)
            if is_too_often or not row.label:
                self._refuse_unknowable(row)
            if is_too_often or not copies:
                refused.append(f"{row.where}: {self._why_not(row, len(copies))}.")
                continue
            left = [copy for copy in copies if copy.is_learned and copy not in self._taken]
            # The latest goes first, of those that are spelled just as the row is.
            left.sort(key=lambda copy: copy.exact_hash == row.exact_hash)
            held_out = [copy for copy in copies if not copy.is_learned]
            self._taken |= dict.fromkeys([*(left[-1:] if row.label else left), *held_out], row)
        if refused:
            lines = refused[:_LINES_SHOWN]
            if len(refused) > _LINES_SHOWN:
                lines.append(f"And {len(refused) - _LINES_SHOWN:,} more.")
            lines.append("Correct those rows, or delete them. Nothing was changed.")
            raise InputError("\n".join(lines))
        staying = [row for row in rows if not self._taken.keys() >= set(self._matching(row))]
        if staying:
            notices.append(
                f"{format_count(len(staying), 'row')} had been learned more often than listed, as "
                f"at {staying[0].where}, and the other copies stay. To remove every copy, give a "
                "file with only the texts."
            )

    def _matching(self, row: Example) -> list[_Copy]:
        """Return the copies of a row's text that have its label, or all if it has no label."""
        copies = self._copies[row.text_hash]
        return [copy for copy in copies if not row.label or copy.has_label(row.label)]

    def _why_not(self, row: Example, copies: int) -> str:
        """Return why a row cannot be removed, given how many `copies` of it the tasks have."""
        if copies:
            return f"is listed more often than the classifier's files had it ({copies:,})"
        labels = [str(copy.label) for copy in self._copies[row.text_hash]]
        if labels:
            return f'has the label {format_names(sorted(set(labels)))} there, and not "{row.label}"'
        return "was never learned, or has been removed already"

    def _take_other_labels(self, rows: Sequence[Example]) -> None:
        """Take every copy of the rows' texts that has none of the labels that `rows` give it."""
        by_text = defaultdict(list)
        for row in rows:
            if not row.label:
                raise InputError(
                    f"{row.where}: has no label, and --other-labels needs the right one."
                )
            by_text[row.text_hash].append(row)
        for text_hash, given in by_text.items():
            for copy in self._copies[text_hash]:
                if copy.label and not any(copy.has_label(row.label) for row in given):
                    self._taken[copy] = given[0]
        found = {row.text_hash for row in self._taken.values()}
        for text_hash, given in by_text.items():
            if text_hash not in found:
                self._refuse_unknowable(given[0])
        if not self._taken:
            raise InputError(
                "--other-labels: none of those texts has another label. Nothing was changed."
            )

    def _records(self) -> Iterator[RemovedText]:
        """Yield a record for each text and label that was taken from a task."""
        taken = ((row.text_hash, copy.task, copy.label) for copy, row in self._taken.items())
        for text_hash, task, label in dict.fromkeys(taken):
            left = (copy for copy in self._copies[text_hash] if copy not in self._taken)
            kept = sum((copy.task, copy.label) == (task, label) for copy in left)
            yield RemovedText(
                task=task, text_hash=text_hash.hex(), label=str(label), copies_kept=kept
            )
