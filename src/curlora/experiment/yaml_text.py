"""YAML 1.2 from a file that anyone may have written, within limits."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from curlora.errors import InputError
from curlora.experiment.decoding import find_decoding

MAX_CHARACTERS = 1_000_000
"""Of the file, and again once its aliases are expanded."""
MAX_NESTING = 40
# Text copied from a web page has no-break spaces, which YAML takes for part of a key.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*(?:\w+:[ \xa0]+)?", re.MULTILINE)


class _DatesAsText(SafeConstructor):
    """A task may be called 2024-10-01."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_yaml_text(path: Path, origin: str) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{origin}: cannot be read ({error.strerror}).") from None
    if len(content) > MAX_CHARACTERS:
        raise InputError(
            f"{origin}: is above {MAX_CHARACTERS:,} bytes, the limit for an experiment file. If it "
            "holds data, `curlora init` writes an experiment for it."
        )
    text = find_decoding(origin, lambda: io.BytesIO(content)).open(io.BytesIO(content)).read()
    return _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)


def parse_yaml(text: str, origin: str) -> Any:
    """YAML 1.2, in which `no` is a string and `1e-3` a number."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    try:
        _refuse_large(text, origin)
        return yaml.load(text)
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        raise InputError(
            f"{place}: this is not valid YAML ({problem}). {_remedy(problem)}"
        ) from None


def _remedy(problem: str) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces, not tabs."
    if "'`'" in problem:
        return "Remove the ``` lines."
    if "escape" in problem:
        return "Put a Windows path in single quotes, or write it with /."
    if "duplicate key" in problem:
        return "Keep one."
    return "Check the indentation and quotes."


@dataclass
class _Extent:
    anchor: str | None
    characters: int = 1
    depth: int = 0


def _refuse_large(text: str, origin: str) -> None:
    """Measures what the aliases would expand to, without expanding them."""
    anchors: dict[str | None, _Extent] = {}
    inside = [_Extent(None)]
    for event in YAML(typ="safe", pure=True).parse(text):
        done = _Extent(None, 0)
        if isinstance(event, events.CollectionStartEvent):
            inside.append(_Extent(event.anchor))
            anchors[event.anchor] = _Extent(None, depth=MAX_NESTING)  # an alias here never ends
        elif isinstance(event, events.CollectionEndEvent):
            done = inside.pop()
            anchors[done.anchor] = done
        elif isinstance(event, events.ScalarEvent):
            done = anchors[event.anchor] = _Extent(None, len(event.value) or 1)
        elif isinstance(event, events.AliasEvent):
            done = anchors.get(event.anchor, done)
        inside[-1].characters += done.characters
        inside[-1].depth = max(inside[-1].depth, done.depth + 1)
        place = f"{origin}, line {event.start_mark.line + 1}"
        if len(inside) + done.depth > MAX_NESTING:
            raise InputError(f"{place}: is nested more than {MAX_NESTING} deep. Flatten it.")
        if inside[-1].characters > MAX_CHARACTERS:
            raise InputError(
                f"{place}: its aliases expand to more than {MAX_CHARACTERS:,} characters, which is "
                "the limit. Use fewer."
            )
