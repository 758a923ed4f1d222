"""Changes that the command line makes to an experiment. They win over everything in the file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curlora.config.base import as_list
from curlora.config.document import Document, Key, entry_name, parse_yaml, plain
from curlora.config.schema import DEFAULT_METHODS
from curlora.config.training import TrainingConfig
from curlora.errors import InputError, suggest

# What a bare string stands for under each key, so that a setting can be added beside it.
_SHORTHAND = {
    "model": "name",
    "tasks": "name",
    "methods": "adapter",
    "train": "path",
    "eval": "path",
    "perplexity": "source",
}


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Read the arguments of `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as key=value, like training.epochs=1.")
        overrides[key.strip()] = parse_yaml(value, f"--set {assignment}")
    return overrides


def apply_overrides(document: Document, overrides: Mapping[str, Any]) -> None:
    document.values.setdefault("methods", list(DEFAULT_METHODS))
    for section in document.values.keys() & {"methods", "tasks"}:
        document.values[section] = as_list(document.values[section])
    # From the general to the particular, so that the particular wins.
    for dotted, value in sorted(_flattened(overrides), key=lambda item: _specificity(item[0])):
        argument = f"--set {dotted}"
        for key in list(_assign(document.values, dotted.split("."), plain(value), (), argument)):
            document.overridden[key] = argument
            _outrank(document.values, key, value)


def _flattened(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for dotted, value in overrides.items():
        if dotted.split(".")[-1] == "training" and isinstance(value, Mapping):
            yield from ((f"{dotted}.{key}", item) for key, item in value.items())
        else:
            yield dotted, value


def _specificity(dotted: str) -> int:
    section, dot, _ = dotted.partition(".")
    return {"training": 1, "methods": 2, "tasks": 3}.get(section, 1) if dot else 0


def _assign(node: Any, parts: list[str], value: Any, at: Key, argument: str) -> Iterator[Key]:
    """Set `parts` below `node`, and yield each key that was set."""
    places: Sequence[Any] = [parts[0]]
    if isinstance(node, list):
        places, parts = _entries(node, parts, argument)
    section = next((part for part in reversed(at) if isinstance(part, str)), "")
    for place in places:
        if len(parts) == 1:
            node[place] = plain(value)
            yield (*at, place)
            continue
        below = node[place] if isinstance(node, list) else node.get(place)
        shorthand = _SHORTHAND.get(section if isinstance(node, list) else place)
        if isinstance(below, str) and shorthand:
            below = {shorthand: below}
        if not isinstance(below, dict | list | None):
            raise InputError(f"{argument}: `{place}` is a single value, with no keys below it.")
        node[place] = {} if below is None else below
        yield from _assign(node[place], parts[1:], value, (*at, place), argument)


def _entries(entries: list[Any], parts: list[str], argument: str) -> tuple[list[int], list[str]]:
    """The entries that the first parts name, by name (which may hold dots) or by position."""
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        found = [index for index, entry in enumerate(entries) if name in _names(entry)]
        if found:
            return found, [name, *parts[length:]]
    if parts[0].isdecimal() and int(parts[0]) < len(entries):
        return [int(parts[0])], parts
    names = dict.fromkeys(entry_name(entry) or str(index) for index, entry in enumerate(entries))
    raise InputError(f'{argument}: there is no "{parts[0]}". {suggest(parts[0], names)}')


def _names(entry: Any) -> list[str | None]:
    rank = entry.get("rank", 16) if isinstance(entry, dict) else 16
    return [entry_name(entry), f"{entry_name(entry)}-{rank}"]


def _outrank(values: dict[str, Any], key: Key, value: Any) -> None:
    """Make a training setting hold where a more particular one in the file would have won."""
    setting = key[-1]
    if setting not in TrainingConfig.model_fields:
        return
    methods, tasks = _blocks(values.get("methods")), _blocks(values.get("tasks"))
    beaten: list[Any] = []
    match key[:-1]:
        case ("training",):
            beaten = [*methods, *(task.get("training") for task in tasks)]
            beaten += [block for method in methods for block in _by_task(method).values()]
        case ("tasks", int(index), "training"):
            beaten = [
                _by_task(method).get(entry_name(values["tasks"][index])) for method in methods
            ]
        case ("methods", int(index)):
            method = values["methods"][index]
            beaten = list(_by_task(method).values())
            for task in tasks:
                if setting in (task.get("training") or {}):
                    if isinstance(value, Mapping):
                        raise InputError(
                            f"--set: task {entry_name(task)} sets its own `{setting}`, so one "
                            f"method cannot sweep it. Sweep `training.{setting}` instead."
                        )
                    block = {**_by_task(method).get(entry_name(task), {}), setting: plain(value)}
                    method["tasks"] = {**_by_task(method), entry_name(task): block}
    for block in _blocks(beaten):
        block.pop(setting, None)


def _blocks(entries: Any) -> list[dict[Any, Any]]:
    return [entry for entry in as_list(entries) if isinstance(entry, dict)]


def _by_task(method: dict[str, Any]) -> dict[Any, Any]:
    return tasks if isinstance(tasks := method.get("tasks"), dict) else {}
