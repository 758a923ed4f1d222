"""An experiment as written, and the way from a mistake in it back to its line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, MappingNode, SequenceNode

from curlora.errors import InputError, suggest
from curlora.experiment.base import Settings
from curlora.experiment.yaml_text import MAX_NESTING, read_yaml_text
from curlora.experiment.yaml_text import parse_yaml as parse_yaml

PRESETS = Path(__file__).parent / "presets"

Key = tuple[str | int, ...]
Block = TypeVar("Block", bound=Settings)


@dataclass
class Document:
    values: dict[str, Any]
    name: str = "experiment"
    origin: str = "the experiment"
    folder: Path = Path()
    text: str = ""
    overridden: dict[Key, str] = field(default_factory=dict)
    """The command-line argument that set a key."""

    def validate(self, block: type[Block], values: Any, at: Key = ()) -> Block:
        try:
            return block.model_validate(values, context={"folder": self.folder})
        except ValidationError as invalid:
            key, problem = _explain(invalid.errors()[0])
            raise self.error((*at, *key), problem) from None

    def error(self, key: Key, problem: str) -> InputError:
        for start, argument in reversed(self.overridden.items()):
            if key[: len(start)] == start:
                return InputError(f"{argument}: `{self._dotted(key)}`: {problem}")
        line = self._line(key)
        place = f"{self.origin}, line {line}" if line else self.origin
        return InputError(
            f"{place}: `{self._dotted(key)}`: {problem}" if key else f"{place}: {problem}"
        )

    def _dotted(self, key: Key) -> str:
        """The key as `--set` takes it, with list entries called by their names."""
        parts, value = [], self.values
        for part in key:
            value = child(value, part)
            parts.append(entry_name(value) or part if isinstance(part, int) else part)
        return ".".join(map(str, parts))

    def _line(self, key: Key) -> int | None:
        node, line = YAML(typ="safe", pure=True).compose(self.text), None
        for part in key:
            if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                marked = node = node.value[part]
            elif isinstance(node, MappingNode) and part in (name.value for name, _ in node.value):
                marked, node = next(pair for pair in node.value if pair[0].value == part)
            elif isinstance(part, int):
                continue  # one entry, written without its list
            else:
                break
            line = marked.start_mark.line + 1
        return line


def child(value: Any, part: str | int) -> Any:
    if isinstance(value, list) and isinstance(part, int) and part < len(value):
        return value[part]
    return value.get(part) if isinstance(value, dict) else None


def entry_name(entry: Any) -> str | None:
    """What a task, method or text in a list is called."""
    if isinstance(entry, dict):
        entry = entry.get("name") or entry.get("adapter") or entry.get("builtin")
    return entry if isinstance(entry, str) else None


def _explain(error: ErrorDetails) -> tuple[Key, str]:
    # A union adds the name of the type that it tried, which the user never wrote.
    key = tuple(
        part
        for part in error["loc"]
        if isinstance(part, int) or (part.isidentifier() and part not in ("str", "int", "float"))
    )
    context, found = error.get("ctx", {}), error["input"]
    if error["type"] == "mistake":
        return (*key, context["key"]) if context["key"] else key, context["message"]
    if error["type"] == "missing":
        return key, "is missing. Add it."
    if error["type"] == "too_short":
        return key, f"needs at least {context['min_length']} in its list."
    if error["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return key, f'"{found}" is not a choice. {suggest(str(found), choices)}'
    wanted = (
        error["msg"].removeprefix("Input ").replace("a valid ", "a ").replace("a int", "an int")
    )
    if error["type"] in ("model_type", "dict_type"):
        wanted = "should be a mapping of `key: value`"
    problem = f"{wanted}, but is {_shown(found)}."
    if isinstance(found, list):
        problem += " To try several values of a training setting, write `{sweep: [...]}`."
    return key, problem


def _shown(value: Any) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def open_document(source: str | PathLike[str] | Mapping[str, Any]) -> Document:
    """Read an experiment from a file, a preset's name, or a mapping with the file's keys."""
    if isinstance(source, Mapping):
        return Document(plain(source))
    path, origin = Path(source), fspath(source)
    if not path.is_file():
        if origin not in preset_names():
            raise InputError(
                f'"{origin}" is neither an experiment file nor a preset. '
                + suggest(origin, preset_names())
            )
        path, origin = PRESETS / f"{origin}.yaml", f"preset {origin}"
    text = read_yaml_text(path, origin)
    values = parse_yaml(text, origin)
    if not isinstance(values, dict):
        raise InputError(f"{origin}: an experiment is a mapping with at least `model` and `tasks`.")
    return Document(plain(values), path.stem, origin, path.parent, text)


def leave_the_package(document: Document) -> None:
    """Make a preset's paths relative to the working folder, but for the files that ship with it."""

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(item) for key, item in value.items()}
        if isinstance(value, list):
            return [located(item) for item in value]
        return shipped.get(value, value) if isinstance(value, str) else value

    if document.folder == PRESETS:
        shipped = {f.relative_to(PRESETS).as_posix(): str(f) for f in PRESETS.glob("*/*")}
        document.values, document.folder = located(document.values), Path()


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made of lists, dicts and strings, in which no two places share an object."""
    if depth > MAX_NESTING:
        raise InputError(f"the experiment is nested more than {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    if isinstance(value, list | tuple | range):
        return [plain(item, depth + 1) for item in value]
    return fspath(value) if isinstance(value, PathLike) else value
