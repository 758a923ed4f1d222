"""Corrections to a trained classifier, and how they change its tasks' rows and classes.

An amendment covers the tasks that its head had when it was made. Those tasks are from then on
trained and scored as if their files had been corrected. Keys are still computed from the rows as
they were read, so an amendment makes no stored work stale.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pydantic import BaseModel

from curlora.data.examples import AbsentSplit, Split, TaskData
from curlora.hashing import digest


class RemovedText(BaseModel):
    """A text that was taken out of a task, under one label.

    Args:
        task: The task's name.
        text_hash: The text's hash, in hexadecimal.
        label: Its class, as that was called at the time.
        copies_kept: How many of its training rows stay. No held-out row does.
    """

    task: str
    text_hash: str
    label: str
    copies_kept: int = 0


class Amendment(BaseModel):
    """One use of `curlora amend`. Rows are removed first, then classes renamed, and then retired.

    Args:
        date: The day on which it was made.
        head: The classifier's head, or None if only text was dropped.
        tasks: The tasks that it covers.
        removed: The texts that were taken out.
        training_rows: How many training rows those were.
        held_out_rows: How many held-out rows those were.
        emptied: The classes that were left without a training row, and so are gone with their
            held-out rows.
        renamed: Each class's new name, by its old one.
        merged: The old names whose classes were merged with another.
        retired: The classes that are no longer predicted.
        drops_text: Whether the folder's texts were deleted.
        not_rescored: The tasks that could not be scored again at every stage.
    """

    date: str
    head: str | None
    tasks: list[str]
    removed: list[RemovedText] = []
    training_rows: int = 0
    held_out_rows: int = 0
    emptied: list[str] = []
    renamed: dict[str, str] = {}
    merged: list[str] = []
    retired: list[str] = []
    drops_text: bool = False
    not_rescored: list[str] = []

    def new_name(self, name: str) -> str:
        """Return what the class `name` is called after this amendment."""
        return self.renamed.get(name, name)

    def sentences(self) -> Iterator[str]:
        """Yield a sentence for each thing that was done."""
        if self.removed:
            rows = "row" if self.training_rows == 1 else "rows"
            held_out = f", and {self.held_out_rows:,} held out" if self.held_out_rows else ""
            yield f"Removed {self.training_rows:,} training {rows}{held_out}."
        for name in self.emptied:
            yield f'"{name}" has no rows left, and is gone with any held-out ones.'
        for old, new in self.renamed.items():
            if old in self.merged:
                yield f'Merged "{old}" into "{new}".'
            else:
                yield f'Renamed "{old}" to "{new}".'
        for name in self.retired:
            yield f'Retired "{name}".'
        if self.drops_text:
            yield "Deleted all stored text."
        if self.not_rescored:
            yield (
                f"{', '.join(self.not_rescored)} could not be scored again at stages whose texts "
                "or weights are gone. Any scores that are left there are from before this change."
            )


def covering(task: str, amendments: Iterable[Amendment]) -> list[Amendment]:
    """Return the amendments that change the classes or the rows of `task`, oldest first."""
    return [each for each in amendments if each.head and task in each.tasks]


def latest_name(name: str, amendments: Iterable[Amendment]) -> str:
    """Return what the class `name` is called after some amendments."""
    for amendment in amendments:
        name = amendment.new_name(name)
    return name


def amended_classes(classes: Iterable[str], amendments: Iterable[Amendment]) -> list[str]:
    """Return a head's classes after some amendments, in order. Retired ones are still listed."""
    for amendment in amendments:
        classes = [amendment.new_name(name) for name in classes if name not in amendment.emptied]
    return list(dict.fromkeys(classes))


def retired_classes(head: str | None, amendments: Iterable[Amendment]) -> frozenset[str]:
    """Return the classes that `head` no longer predicts. Renaming one brings it back."""
    retired: set[str] = set()
    for amendment in amendments:
        if amendment.head == head:
            retired = (retired - amendment.renamed.keys()) | set(amendment.retired)
    return frozenset(retired)


def amended_labels(
    split: Split, task: str, amendments: Iterable[Amendment], is_training: bool
) -> list[str | None]:
    """Return the class that each row of a split has now, or None for a row that was removed.

    Args:
        split: The rows, as they were read.
        task: The name of their task.
        amendments: All of the folder's amendments.
        is_training: Whether they are the training rows, of which some copies may have been kept.
    """
    labels: list[str | None] = [*split.labels]
    for amendment in covering(task, amendments):
        to_keep = {
            (bytes.fromhex(text.text_hash), text.label): text.copies_kept if is_training else 0
            for text in amendment.removed
            if text.task == task
        }
        for row, label in enumerate(labels):
            if label is None:
                continue
            labels[row] = amendment.new_name(label)
            key = (split.text_hashes[row], label)
            if to_keep.get(key) == 0 or (label in amendment.emptied and not is_training):
                labels[row] = None
            elif key in to_keep:
                to_keep[key] -= 1
    return labels


def amend_task(data: TaskData, amendments: Sequence[Amendment]) -> TaskData:
    """Return a task with its rows and classes corrected, or `data` itself if nothing applies.

    The training rows of a retired class stay, as examples of what the other classes are not. Its
    held-out rows are left out, since they can no longer be answered rightly.

    Args:
        data: The task, as it was read.
        amendments: All of the folder's amendments.
    """
    own = covering(data.name, amendments)
    retired = retired_classes(data.task.head_name, amendments)
    if not (data.task.spec.has_head and (own or retired)):
        return data

    def amend(split: Split, is_training: bool) -> Split:
        left_out = frozenset() if is_training else retired
        if not split.labels:  # an earlier release recorded only how many rows each class had
            return _amend_counts(split, own, left_out)
        labels = amended_labels(split, data.name, own, is_training)
        kept = {row: label for row, label in enumerate(labels) if label and label not in left_out}
        return _with_labels(split, kept)

    train = amend(data.train, is_training=True)
    return replace(
        data,
        # A class that was emptied has rows again if its file has been changed since.
        classes=list(dict.fromkeys([*amended_classes(data.classes, own), *train.counts])),
        train=train,
        eval=amend(data.eval, is_training=False),
        dev=data.dev and amend(data.dev, is_training=False),
        retired=retired,
        unamended=data,
    )


def amended_rows(
    data: TaskData, amendments: Sequence[Amendment], with_eval: bool
) -> Counter[tuple[bytes, str | None]]:
    """Count the hash and the present label of each row that a task has left, in any of its splits.

    Args:
        data: The task, as it was read.
        amendments: All of the folder's amendments.
        with_eval: Whether its evaluation rows count.
    """
    rows: Counter[tuple[bytes, str | None]] = Counter()
    for split in filter(None, (data.train, data.dev, data.eval if with_eval else None)):
        labels = amended_labels(split, data.name, amendments, split is data.train)
        rows.update(row for row in zip(split.text_hashes, labels, strict=False) if row[1])
    return rows


def _with_labels(split: Split, labels: dict[int, str]) -> Split:
    """Return a split with only some of its rows, given by index with the label of each."""
    if [*labels.values()] == split.labels:
        return split
    if split.examples:
        return Split([replace(split.examples[row], label=label) for row, label in labels.items()])
    return AbsentSplit(
        dict(sorted(Counter(labels.values()).items())),
        digest(split.digest, [*labels.items()]),
        text_hashes=[split.text_hashes[row] for row in labels],
        labels=[*labels.values()],
        ids=[split.ids[row] for row in labels],
    )


def _amend_counts(split: Split, amendments: Sequence[Amendment], left_out: frozenset[str]) -> Split:
    """Return a split whose rows are unknown, with its class counts amended."""
    counts: Counter[str] = Counter()
    for name, count in split.counts.items():
        for now in set(amended_classes([name], amendments)) - left_out:
            counts[now] += count
    if counts == split.counts:
        return split
    return AbsentSplit(dict(counts), digest(split.digest, counts), text_hashes=split.text_hashes)
