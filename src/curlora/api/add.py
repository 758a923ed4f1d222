"""`curlora add`: append tasks for new files to an experiment, and keep the rest as written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode

from curlora.api.entries import as_written, describe_guess, flow_yaml
from curlora.config import Experiment, TaskConfig, load_experiment
from curlora.config.base import as_list
from curlora.config.document import Document, open_document, parse_yaml
from curlora.data.guessing.splits import Part, group_into_tasks
from curlora.data.guessing.tasks import TaskGuess, guess_task
from curlora.data.rows import wanted_columns
from curlora.data.sources import require_path
from curlora.data.tables import label_key
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.store.files import write_atomically
from curlora.suite.choosing import unused_name

# What belongs to one file, and is not handed on to the next.
_OWN = ("name", "builtin", "train", "eval", "watch", "classes", "split_by_class", "holdout")
_OF_THE_FILE = ("name", "train", "eval", "watch", "skip_unlabelled", "skip_empty")


@contextmanager
def with_new_tasks(
    path: Path, files: Sequence[Path], head: str | None, progress: Progress
) -> Iterator[None]:
    """Add a task for each file to the experiment at `path`. Bad input in the context undoes that.

    Args:
        path: An experiment file.
        files: The new rows. A task's splits may be several files. One that is there is skipped.
        head: The head that they train. By default the last task's, if they have its columns.
        progress: Is told what was added.
    """
    experiment, entries = load_experiment(path), []
    names = [name for task in experiment.file.tasks for name in (task.name, *task.step_names)]
    sources = (source for task in experiment.tasks for source in (task.train, task.eval))
    known = {source.path.resolve() for source in sources if source and source.path}
    for stem, parts in group_into_tasks([*map(require_path, files)]):
        if parts[0].path.resolve() in known:
            progress.say(f"{parts[0]}: is in the experiment already.")
            continue
        names.append(unused_name(stem[:100], names))
        guess = _guess(names[-1], parts, experiment, head)
        for notice in describe_guess(guess):
            progress.say(notice)
        entries.append(as_written(guess, path.parent))
    target, before = path.resolve(), path.read_bytes()
    if entries:
        write_atomically(target, _appended(open_document(path), entries))
    try:
        yield
    except InputError as error:
        if not entries:
            raise
        write_atomically(target, before)
        raise InputError(f"{error}\nNothing was added to {path}.") from None


def _guess(name: str, parts: Sequence[Part], experiment: Experiment, head: str | None) -> TaskGuess:
    """Read the file as the last trained task is read, if it has those columns, or else guess."""
    guess = guess_task(name, parts, has_template=any(task.chat for task in experiment.tasks))
    written = as_list(experiment.document.values["tasks"])
    pairs = [pair for pair in zip(experiment.file.tasks, written, strict=True) if not pair[0].watch]
    last, entry = pairs[-1] if pairs else (None, None)
    if last and _has_columns(parts[0], last):
        own = {key: value for key, value in guess.settings.items() if key in _OF_THE_FILE}
        handed_on = _handed_on(last, entry, parts[0])
        guess = TaskGuess(own | handed_on, notices=guess.notices if guess.data else [])
        head = head or (last.head_name if last.spec.has_head else None)
    elif not guess.data:
        raise InputError(guess.notices[-1])
    elif not head and guess.data.task.spec.has_head:
        guess.notices.append(
            f"{name}: has other columns than the last task, so it gets a head of its own. To share "
            "one, name it with --head."
        )
    if head:
        guess.settings["head"] = head
        if guess.settings.get("watch"):
            guess.settings.pop("format", None)
    return guess


def _has_columns(part: Part, task: TaskConfig) -> bool:
    columns = wanted_columns(task)
    return all(map(part.table.with_nested(columns).matching, columns))


def _handed_on(task: TaskConfig, entry: Any, part: Part) -> dict[str, Any]:
    """Return a task's settings that apply to a like file, in the form that they were written."""
    given = task.model_dump(mode="json", exclude_unset=True, exclude=set(_OWN))
    settings = {k: entry.get(k, v) if isinstance(entry, dict) else v for k, v in given.items()}
    if task.labels:  # the new file may spell out what the last one numbered
        values = part.table.with_nested([task.label]).read(task.label, "label", label_key)
        if not set(values) & set(map(label_key, task.labels)):
            del settings["labels"]
    return settings


def _appended(document: Document, entries: list[dict[str, Any]]) -> str:
    """Return the file's text with more tasks, and its comments and layout as they were."""
    text, lines = document.text, list(map(flow_yaml, entries))
    root = YAML(typ="safe", pure=True).compose(text)
    key, tasks = next(pair for pair in root.value if pair[0].value == "tasks")
    if isinstance(tasks, SequenceNode) and not tasks.flow_style:
        end = (text + "\n").index("\n", _end(tasks) - 1)
        added = "".join(f"\n{' ' * tasks.start_mark.column}- {line}" for line in lines)
        changed = text[:end] + added + text[end:]
    elif isinstance(tasks, SequenceNode):
        end = _end(tasks.value[-1])
        changed = f"{text[:end]}, {', '.join(lines)}{text[end:]}"
    else:  # one task, without its list
        listed = ", ".join([flow_yaml(document.values["tasks"]), *lines])
        changed = f"{text[: key.end_mark.index]}: [{listed}]{text[_end(tasks) :]}"
    expected = document.values | {"tasks": [*as_list(document.values["tasks"]), *entries]}
    with suppress(InputError):
        if parse_yaml(changed, document.origin) == expected:
            return changed
    raise InputError(
        f"{document.origin}: its `tasks` are written in a way that cannot be added to. Add this to "
        f"them by hand: {', '.join(lines)}"
    )


def _end(node: Any) -> int:
    """Return where a node's last value ends, which is before any comments that follow it."""
    while not (isinstance(node, ScalarNode) or node.flow_style):
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)
