"""The command line as the top layer of settings: `--model`, `--seed` and `--set`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from curlora.config.base import as_list
from curlora.config.document import (
    Document,
    Key,
    entry_name,
    parse_yaml,
    plain_copy,
    resolve_preset_paths,
)
from curlora.config.schema import DEFAULT_METHODS
from curlora.config.sources import TextConfig
from curlora.config.training import TrainingConfig, training_layers
from curlora.config.user_code.classes import without_files
from curlora.errors import InputError, suggest

# The setting that a bare string gives under each key. The string is expanded into a mapping, so
# that `--set` can add another setting beside it.
_SHORTHAND = {
    "model": "name",
    "tasks": "name",
    "methods": "adapter",
    "train": "path",
    "eval": "path",
    "perplexity": "source",
}


@dataclass(frozen=True)
class Overrides:
    """The command line's settings. They win over everything in the file.

    Args:
        model: `--model`.
        seeds: Every `--seed`.
        settings: Every `--set`, by its dotted key.
    """

    model: str | PathLike[str] | None = None
    seeds: Sequence[int] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    def over(self, document: Document) -> Document:
        """Return a copy of `document` with these overrides applied.

        The copy needs no command line to give the same experiment, so it can be saved and rerun.
        """
        values = plain_copy(document.values)
        document = replace(document, values=values, overridden=dict(document.overridden))
        values.setdefault("methods", list(DEFAULT_METHODS))
        for section in values.keys() & {"methods", "tasks"}:
            values[section] = as_list(values[section])
        if self.model is not None:
            values["model"] = _replace_model(values.get("model"), fspath(self.model))
            document.overridden["model", "name"] = "--model"
        if len(self.seeds):
            values["seeds"] = plain_copy(list(self.seeds))
            document.overridden["seeds",] = "--seed"
        # From the general to the particular, so that the particular wins.
        settings = _flatten_training_blocks(self.settings)
        for dotted, value in sorted(settings, key=lambda setting: _specificity(setting[0])):
            argument = f"--set {dotted}"
            for key in list(_assign(values, dotted.split("."), plain_copy(value), (), argument)):
                document.overridden[key] = argument
                if key[-1] in TrainingConfig.model_fields:
                    _make_strongest(document, key)
        resolve_preset_paths(document)
        return document


def parse_assignments(assignments: Sequence[str], option: str = "--set") -> dict[str, Any]:
    """Parse the `key=value` arguments of `option` into a dict. Each value is read as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            example = "training.epochs=1" if option == "--set" else "enable_thinking=true"
            raise InputError(f"{option} {assignment}: write it as key=value, like {example}.")
        overrides[key.strip()] = parse_yaml(value, f"{option} {assignment}")
    return overrides


def _replace_model(written: Any, name: str) -> dict[str, Any]:
    """Return the file's `model` block, pointed at the model `name` that `--model` gave.

    `revision` and `trust_remote_code` are dropped, since they were meant for the original model.
    """
    kept = written if isinstance(written, dict) else {}
    kept = {key: kept[key] for key in kept if key not in ("revision", "trust_remote_code")}
    folder = Path(name).expanduser()
    return kept | {"name": str(folder.absolute()) if folder.is_dir() else name}


def _flatten_training_blocks(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each override as (dotted key, value), splitting `training` mappings by setting."""
    for dotted, value in overrides.items():
        if dotted.split(".")[-1] == "training" and isinstance(value, Mapping):
            yield from ((f"{dotted}.{key}", item) for key, item in value.items())
        else:
            yield dotted, value


def _specificity(dotted: str) -> int:
    """Return a sort key for a dotted `--set` key: whole sections, general, methods, then tasks."""
    section, dot, _ = dotted.partition(".")
    return {"training": 1, "methods": 2, "tasks": 3}.get(section, 1) if dot else 0


def _assign(node: Any, parts: list[str], value: Any, at: Key, argument: str) -> Iterator[Key]:
    """Set `value` at the path `parts` below `node`, and yield the full key path of each change.

    A name can match several list entries, so there may be more than one change.

    Args:
        node: The dict or list to change in place.
        parts: The rest of the dotted key.
        value: The new value.
        at: The key path of `node` in the document.
        argument: The `--set` argument, for error messages.
    """
    places: Sequence[Any] = [parts[0]]
    if isinstance(node, list):
        is_named = any(parts[0] in _entry_aliases(entry) for entry in node)
        if at == ("perplexity",) and parts[0] in TextConfig.model_fields and not is_named:
            parts = ["0", *parts]  # a setting of the first text, which is the main one
        places, parts = _find_entries(node, parts, argument)
    section = next((part for part in reversed(at) if isinstance(part, str)), "")
    for place in places:
        if len(parts) == 1:
            node[place] = plain_copy(value)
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


def _find_entries(
    entries: list[Any], parts: list[str], argument: str
) -> tuple[list[int], list[str]]:
    """Find the list entries that the start of a dotted key names, by name or by position.

    Returns their indices, and `parts` with a name that contains dots joined into a single part.
    Raises `InputError` if no entry matches.
    """
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        found = [index for index, entry in enumerate(entries) if name in _entry_aliases(entry)]
        if found:
            return found, [name, *parts[length:]]
    if parts[0].isdecimal() and int(parts[0]) < len(entries):
        return [int(parts[0])], parts
    names = dict.fromkeys(entry_name(entry) or str(index) for index, entry in enumerate(entries))
    raise InputError(f'{argument}: there is no "{parts[0]}". {suggest(parts[0], names)}')


def _entry_aliases(entry: Any) -> list[str | None]:
    """Return the names by which `--set` can address a list entry, such as `lora` and `lora-16`."""
    rank = entry.get("rank", 16) if isinstance(entry, dict) else 16
    name = entry_name(entry)
    return [name, name and without_files(name), f"{name}-{rank}"]


def _make_strongest(document: Document, key: Key) -> None:
    """Make the training setting that `--set` put at `key` win over more specific blocks.

    The setting is deleted from those blocks. If it was set for one method and a task also sets it,
    the value is instead copied into the method's settings for that task.
    """
    block, setting = key[:-1], key[-1]
    value = document.at(key)
    methods = enumerate(as_list(document.at(("methods",))))
    tasks = enumerate(as_list(document.at(("tasks",))))
    for (method, entry), (task, written) in product(methods, tasks):
        name = entry_name(written)
        layers = training_layers(method, task, name)
        if block not in layers:
            continue
        for layer in reversed(layers[layers.index(block) + 1 :]):
            stronger = document.at(layer)
            if not (isinstance(stronger, dict) and setting in stronger):
                continue
            if (block[0], layer[0]) != ("methods", "tasks"):
                del stronger[setting]
            elif isinstance(value, Mapping):
                raise InputError(
                    f"--set: task {name} sets its own `{setting}`, so one method cannot sweep it. "
                    f"Sweep `training.{setting}` instead."
                )
            else:  # other methods still need the task's value
                for_task = (document.at(layers[-1]) or {}) | {setting: value}
                entry["tasks"] = (entry.get("tasks") or {}) | {name: for_task}
