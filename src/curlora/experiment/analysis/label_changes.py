"""Find labels that a classifier's tasks disagree on, and give the `amend` command for each."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from curlora.config import RowSource
from curlora.data.amendments import latest_name
from curlora.data.examples import TaskData
from curlora.data.inputs import Inputs
from curlora.findings.wording import amend_command, format_count, make_finding
from curlora.store.finding_records import Finding

CLASS_REPLACED = "class-replaced"
_RELABELLED = "texts-relabelled"
_OLD_CLASS = "old-class-returns"


def label_findings(inputs: Inputs, folder: Path) -> list[Finding]:
    """Return the findings on texts that come again under another label, and on old class names.

    Args:
        inputs: The experiment's tasks, with the amendments so far.
        folder: The run folder, for the commands.
    """
    found: list[Finding] = []
    learned: dict[str, dict[bytes, set[str]]] = {}
    trained = [d for d in inputs.tasks.values() if d.task.spec.has_head and not d.task.watch]
    heads = [data.task.head_name for data in trained]
    for data in trained:
        found += _old_classes(data, inputs, folder)
        if heads.count(data.task.head_name) == 1 or data.task.split_by_class:
            continue
        earlier, own = learned.setdefault(data.task.head_name, {}), _labels_by_text(data)
        found += _relabelled_texts(data, earlier, own, folder)
        for text, labels in own.items():
            earlier.setdefault(text, set()).update(labels)
    return found


def refreshed_findings(findings: Sequence[Finding], inputs: Inputs, folder: Path) -> list[Finding]:
    """Return a manifest's findings without those that the last of `inputs.amendments` resolved."""
    last = inputs.amendments[-1]
    gone = [f'"{name}"' for name in (*last.renamed, *last.retired, *last.emptied)]
    standing = {(finding.code, finding.task) for finding in label_findings(inputs, folder)}

    def is_resolved(finding: Finding) -> bool:
        if finding.code in (_RELABELLED, _OLD_CLASS):
            return (finding.code, finding.task) not in standing
        if finding.code == "train-eval-overlap":
            return not _overlaps(inputs, str(finding.task))
        return finding.code == CLASS_REPLACED and any(name in finding.message for name in gone)

    return [finding for finding in findings if not is_resolved(finding)]


def _overlaps(inputs: Inputs, task: str) -> bool:
    """Return whether any of a task's evaluation texts may still be among the training texts."""
    if task not in inputs.tasks or not all(d.train.text_hashes for d in inputs.tasks.values()):
        return True
    held_out = inputs.tasks[task].eval
    texts = set(held_out.text_hashes)
    is_unknown = len(held_out) > 0 and not texts
    return is_unknown or any(texts.intersection(d.train.text_hashes) for d in inputs.tasks.values())


def _labels_by_text(data: TaskData) -> dict[bytes, set[str]]:
    """Return the labels that a task gives each text, by the text's hash, as far as is known."""
    found = defaultdict(set)
    for split in filter(None, (data.train, data.eval, data.dev)):
        for text, label in zip(split.text_hashes, split.labels, strict=False):
            found[text].add(label)
    return found


def _relabelled_texts(
    data: TaskData, earlier: dict[bytes, set[str]], own: dict[bytes, set[str]], folder: Path
) -> Iterator[Finding]:
    """Yield a finding if a task gives texts another label than its head's earlier tasks did."""
    changed = [text for text, labels in own.items() if earlier.get(text, labels) - labels]
    if not changed:
        return
    was, now = min(earlier[changed[0]] - own[changed[0]]), min(own[changed[0]])
    options = ["--remove", _shown_path(data.task.train)]
    if data.task.eval and not set(changed).isdisjoint(data.eval.text_hashes):
        options += ["--remove", _shown_path(data.task.eval)]
    command = amend_command(folder, data.task.head_name, *options, "--other-labels")
    evidence = (
        f"{data.name}: {format_count(len(changed), 'text')} had been learned or held out under "
        f'another label, such as "{was}" for "{now}". The old labels stay in the classifier, and '
        f"compete with the new. If the new ones are right, take the old out: {command}"
    )
    yield make_finding(_RELABELLED, evidence, task=data.name)


def _shown_path(source: RowSource | None) -> str:
    """Return a source's file as the user would write it here, or "FILE" if it is no file."""
    if not (source and source.path):
        return "FILE"
    try:
        return Path(os.path.relpath(source.path)).as_posix()
    except ValueError:  # on another Windows drive
        return source.path.as_posix()


def _old_classes(data: TaskData, inputs: Inputs, folder: Path) -> Iterator[Finding]:
    """Yield a finding for each class of a task that was renamed or retired before it was added."""
    head = data.task.head_name
    own = [each for each in inputs.amendments if each.head == head]
    before = [each for each in own if data.name not in each.tasks]
    for name, rows in data.train.counts.items():
        has = f'{data.name}: has {format_count(rows, "training row")} of "{name}"'
        was_retired = any(name in each.retired for each in before)
        is_old_name = latest_name(name, before) != name and name in data.as_read.train.counts
        if was_retired and name in data.retired:
            command = amend_command(folder, head, "--rename", f"{name}=NEW")
            evidence = f"{has}, which is retired. To have them predicted as some class: {command}"
            yield make_finding(_OLD_CLASS, evidence, task=data.name)
        elif is_old_name:
            new = latest_name(name, own)
            command = amend_command(folder, head, "--rename", f"{name}={new}")
            evidence = f'{has}, which was renamed to "{new}". To keep them one class: {command}'
            yield make_finding(_OLD_CLASS, evidence, task=data.name)
