"""`curlora add`: append tasks for new files to an experiment, and keep the rest as written."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode

from curlora.config import Experiment, TaskConfig, load_experiment
from curlora.config.base import as_list
from curlora.config.document import Document, open_document, parse_yaml
from curlora.config.sources import READING_OPTIONS
from curlora.data.amendments import Amendment, covering, latest_name
from curlora.data.cells import cell_text, label_key
from curlora.data.inputs import DataDir
from curlora.data.rows import wanted_columns
from curlora.data.sources import require_path
from curlora.errors import InputError
from curlora.experiment.api.entries import as_written, describe_guess, flow_yaml
from curlora.experiment.api.run import Execution, run_experiment
from curlora.guessing.splits import Part, group_into_tasks
from curlora.guessing.tasks import TaskGuess, guess_task
from curlora.names import format_names, unused_name
from curlora.progress import Progress
from curlora.store.destinations import require_usable
from curlora.store.files import exclusive, write_atomically
from curlora.store.folder import RunFolder
from curlora.store.last_command import recording_outcome
from curlora.store.stored_tasks import amendments_for

# A new task inherits an earlier task's settings, except these. Its classes may be new.
_NOT_INHERITED = {
    "name",
    "builtin",
    "train",
    "eval",
    "watch",
    "classes",
    "split_by_class",
    "holdout",
}
_ALWAYS_GUESSED = ("name", "train", "eval", "watch", "skip_unlabelled", "skip_empty")
_ROW_SELECTION_OPTIONS = {"where", "limit", "sample"}
_LOCK = ".curlora-add.lock"


def add_tasks(
    path: Path,
    files: Sequence[Path],
    head: str | None,
    folder: RunFolder,
    data_dir: DataDir,
    device: str,
    progress: Progress,
) -> bool:
    """Append a task for each new file to an experiment file, and run the experiment.

    On bad input, nothing is added.

    Args:
        path: An experiment file.
        files: The new data files. A task's splits may be several files. A file that is already a
            task is skipped.
        head: The head that the new tasks train. By default that of the last task with the same
            columns.
        folder: The run folder.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        device: The value of `--device`.
        progress: Reports what was added, and shows the training.
    Returns:
        Whether all of the experiment's runs are done.
    """
    with recording_outcome(folder, "experiment"):
        if not path.is_file():
            raise InputError(
                f"{path}: there is no such file. Give an experiment or its run folder."
            )
        require_usable(folder, "experiment")
        # Lock before reading the file, or two commands would each add to their own copy of it.
        with exclusive(folder.path, _LOCK), _with_new_tasks(path, files, head, folder, progress):
            experiment = load_experiment(path)
            results = run_experiment(experiment, folder, data_dir, Execution(device), progress)
    asked = {run.id for run in experiment.runs}
    return all(run.status == "done" for run in results.runs if run.id in asked)


@contextmanager
def _with_new_tasks(
    path: Path, files: Sequence[Path], head: str | None, folder: RunFolder, progress: Progress
) -> Iterator[None]:
    """Append tasks for `files` to the experiment file, and undo that on an `InputError`.

    The edit is not undone if someone else has changed the file while the context was open.
    """
    experiment = load_experiment(path)
    amendments = amendments_for(experiment, folder.manifest())
    entries = []
    if experiment.file.orders != 1:
        raise experiment.document.error(
            ("orders",), "a new task has no one place in several orders. Remove it to add one."
        )
    names = [name for task in experiment.file.tasks for name in (task.name, *task.step_names)]
    sources = (source for task in experiment.tasks for source in (task.train, task.eval))
    known = {source.path.resolve() for source in sources if source and source.path}
    for stem, parts in group_into_tasks([*map(require_path, files)]):
        if parts[0].path.resolve() in known:
            if len(parts) > 1 and not any(part.path.resolve() in known for part in parts[1:]):
                raise InputError(f"{parts[0]}: is a task already. Name {parts[1]} as its `eval`.")
            progress.say(f"{parts[0]}: is a task already. New rows need a file of another name.")
            continue
        names.append(unused_name(stem[:100], names))
        guess = _guess_new_task(names[-1], parts, experiment, head, amendments)
        for notice in describe_guess(guess):
            progress.say(notice)
        entries.append(as_written(guess, path.parent))
    target = path.resolve()
    before = path.read_bytes()
    if entries:
        write_atomically(target, _text_with_tasks(open_document(path), entries))
    after = path.read_bytes()
    try:
        yield
    except InputError as error:
        message = error.with_option("--overwrite", "`curlora run --overwrite`")
        if path.read_bytes() != after:  # to undo our edit would also undo someone else's
            raise InputError(f"{message}\n{path} has changed since. Check its tasks.") from None
        manifest = folder.manifest()
        if entries and manifest and names[-1] in {task.name for task in manifest.tasks}:
            raise message from None  # the folder has it, and may have trained on it
        if entries:
            write_atomically(target, before)
        raise InputError(f"{message}\nNothing was added to {path}.") from None


def _guess_new_task(
    name: str,
    parts: Sequence[Part],
    experiment: Experiment,
    head: str | None,
    amendments: Sequence[Amendment],
) -> TaskGuess:
    """Return the settings for a new task, including the head that it trains.

    They are inherited from the latest trained task with the same columns, or else guessed from the
    data. Raises `InputError` if the head is unclear, or `head` looks like a typo.
    """
    has_template = any(task.chat for task in experiment.tasks)
    written = as_list(experiment.document.values["tasks"])
    for task, entry in reversed([*zip(experiment.file.tasks, written, strict=True)]):
        alike = [] if task.watch else _read_like(task, parts)
        if alike:
            found = guess_task(name, alike, has_template)
            settings = {k: v for k, v in found.settings.items() if k in _ALWAYS_GUESSED}
            guess = TaskGuess(settings | _inherited_settings(task, entry, settings, alike))
            _rename_labels(guess.settings, covering(task.step_names[-1], amendments))
            guess.notices = found.notices if found.data else []
            if not head and task.spec.has_head:
                head = task.head_name
            break
    else:
        guess = guess_task(name, parts, has_template)
        if not guess.data:
            raise InputError(guess.notices[-1])
        if head and not guess.data.task.has_classes:
            raise InputError(
                f"{parts[0]}: has no classes to train a head on, or no task's columns."
            )
        heads = [task.head_name for task in experiment.tasks if task.spec.has_head]
        if heads and not head and guess.data.task.spec.has_head:
            raise InputError(
                f"{parts[0]}: its columns ({format_names(parts[0].table.columns)}) are not those "
                f"of any earlier task, so it is unclear which classifier it trains. To go on with "
                f"the last one, add --head {shlex.quote(heads[-1])}. To start another, which is "
                f"exported by itself, add --head {shlex.quote(name)}."
            )
    if head:
        guess.settings["head"] = head
        if guess.settings.get("watch"):
            guess.settings.pop("format", None)
        known = [task.head_name for task in experiment.tasks]
        if head not in known:
            near = get_close_matches(head, known, n=1, cutoff=0.8)
            if head != name and near:
                raise InputError(
                    f'--head {head}: no earlier task has it. Did you mean "{near[0]}"? To start '
                    f"another classifier, give a name that differs more, or --head {name}."
                )
            guess.notices.append(f'{name}: no earlier task has the head "{head}", so it is new.')
    return guess


def _read_like(task: TaskConfig, parts: Sequence[Part]) -> list[Part]:
    """Return `parts` with an earlier task's reading options, or [] if they lack its columns."""
    source = task.train
    columns = wanted_columns(task)
    if source and source.path and source.path.suffix == parts[0].path.suffix:
        options = source.model_dump(exclude_unset=True, include=READING_OPTIONS)
        parts = [replace(part, options=part.options | options) for part in parts]
    return [*parts] if all(map(parts[0].table.with_nested(columns).matching, columns)) else []


def _inherited_settings(
    task: TaskConfig, entry: Any, guessed: dict[str, Any], parts: Sequence[Part]
) -> dict[str, Any]:
    """Return the settings that a new task inherits from an earlier task with the same columns.

    Args:
        task: The earlier task.
        entry: The earlier task's entry in the experiment file, whose spelling of values is kept.
        guessed: The settings guessed for the new task, which include its sources.
        parts: The new task's splits. Any new labels in them are added to `labels`.
    """
    given = task.model_dump(mode="json", exclude_unset=True, exclude=_NOT_INHERITED)
    settings = {k: entry.get(k, v) if isinstance(entry, dict) else v for k, v in given.items()}
    for role, source in (("train", task.train), ("eval", task.eval or task.train)):
        if role in guessed and source:
            keys = _ROW_SELECTION_OPTIONS if role == "train" or task.eval else {"where"}
            chosen = source.model_dump(mode="json", exclude_unset=True, include=keys)
            where = (chosen.get("where") or {}) | guessed[role].get("where", {})
            settings[role] = guessed[role] | chosen
            if where:
                settings[role]["where"] = where
    if task.labels:  # a value that `labels` lacks is a new class, and is mapped to itself
        named = {"", "-1", *map(label_key, (*task.labels, *task.labels.values()))}
        cells = parts[0].table.with_nested([task.label]).read(task.label, "label", cell_text)
        new = {label_key(c): c.strip() for c in cells if label_key(c) not in named}
        settings["labels"] = task.labels | {value: value for value in new.values()}
    return settings


def _rename_labels(settings: dict[str, Any], amendments: Sequence[Amendment]) -> None:
    """Make a new task's inherited `labels` give the names that their classes have now."""
    if amendments and "labels" in settings:
        labels = settings["labels"].items()
        settings["labels"] = {value: latest_name(name, amendments) for value, name in labels}


def _text_with_tasks(document: Document, entries: list[dict[str, Any]]) -> str:
    """Return the experiment file's text with `entries` appended to its `tasks`.

    Comments and layout are kept. Raises `InputError` if the edited text would not parse as
    expected.
    """
    text = document.text
    lines = list(map(flow_yaml, entries))
    root = YAML(typ="safe", pure=True).compose(text)
    key, tasks = next(pair for pair in root.value if pair[0].value == "tasks")
    if isinstance(tasks, SequenceNode) and not tasks.flow_style:
        end = (text + "\n").index("\n", _end_offset(tasks) - 1)
        added = "".join(f"\n{' ' * tasks.start_mark.column}- {line}" for line in lines)
        changed = text[:end] + added + text[end:]
    elif isinstance(tasks, SequenceNode):
        end = _end_offset(tasks.value[-1])
        changed = f"{text[:end]}, {', '.join(lines)}{text[end:]}"
    else:  # one task, without its list
        listed = ", ".join([flow_yaml(document.values["tasks"]), *lines])
        changed = f"{text[: key.end_mark.index]}: [{listed}]{text[_end_offset(tasks) :]}"
    expected = document.values | {"tasks": [*as_list(document.values["tasks"]), *entries]}
    with suppress(InputError):
        if parse_yaml(changed, document.origin) == expected:
            return changed
    raise InputError(
        f"{document.origin}: its `tasks` are written in a way that cannot be added to. Add this to "
        f"them by hand: {', '.join(lines)}"
    )


def _end_offset(node: Any) -> int:
    """Return the text offset where a YAML node's last value ends, before any trailing comments."""
    while not (isinstance(node, ScalarNode) or node.flow_style):
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)
