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
from curlora.config.training import TrainingConfig, training_layers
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
        """Return a copy of the document with these settings laid over it.

        The copy says by itself what the two said together, so it can be saved and run again.
        """
        values = plain_copy(document.values)
        document = replace(document, values=values, overridden=dict(document.overridden))
        values.setdefault("methods", list(DEFAULT_METHODS))
        for section in values.keys() & {"methods", "tasks"}:
            values[section] = as_list(values[section])
        if self.model is not None:
            values["model"] = _other_model(values.get("model"), fspath(self.model))
            document.overridden["model", "name"] = "--model"
        if len(self.seeds):
            values["seeds"] = plain_copy(list(self.seeds))
            document.overridden["seeds",] = "--seed"
        # From the general to the particular, so that the particular wins.
        for dotted, value in sorted(_flattened(self.settings), key=lambda s: _specificity(s[0])):
            argument = f"--set {dotted}"
            for key in list(_assign(values, dotted.split("."), plain_copy(value), (), argument)):
                document.overridden[key] = argument
                if key[-1] in TrainingConfig.model_fields:
                    _make_strongest(document, key)
        resolve_preset_paths(document)
        return document


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Read the arguments of `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as key=value, like training.epochs=1.")
        overrides[key.strip()] = parse_yaml(value, f"--set {assignment}")
    return overrides


def _other_model(written: Any, name: str) -> dict[str, Any]:
    kept = written if isinstance(written, dict) else {}
    # A revision, and trust in remote code, were given for the other model.
    kept = {key: kept[key] for key in kept if key not in ("revision", "trust_remote_code")}
    folder = Path(name).expanduser()
    return kept | {"name": str(folder.absolute()) if folder.is_dir() else name}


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


def _entries(entries: list[Any], parts: list[str], argument: str) -> tuple[list[int], list[str]]:
    """Find the list entries that the first `parts` name, by name (dots allowed) or position."""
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


def _make_strongest(document: Document, key: Key) -> None:
    """Make the training setting at `key` win over the file's stronger layers."""
    block, setting, value = key[:-1], key[-1], document.at(key)
    methods, tasks = (enumerate(as_list(document.at((part,)))) for part in ("methods", "tasks"))
    for (method, entry), (task, written) in product(methods, tasks):
        layers = training_layers(method, task, name := entry_name(written))
        for layer in reversed(layers[layers.index(block) + 1 :] if block in layers else []):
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
                own = (document.at(layers[-1]) or {}) | {setting: value}
                entry["tasks"] = (entry.get("tasks") or {}) | {name: own}
