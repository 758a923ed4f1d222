"""What each method is called, and which ones a name picks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from curlora.errors import InputError, suggest
from curlora.experiment.document import Document, entry_name, plain
from curlora.experiment.methods import ADAPTERS, Method
from curlora.experiment.variants import Variant

_SHORT = {"learning_rate": "lr", "head_learning_rate": "head_lr"}


def name_methods(document: Document, variants: list[Variant]) -> list[Method]:
    """Call each method by its adapter and rank, then by what tells it from the others."""
    namesakes = defaultdict(list)
    for variant in variants:
        namesakes[_stem(variant)].append(_written(variant))
    telling = {stem: _telling_settings(written) for stem, written in namesakes.items()}
    methods: dict[str, Method] = {}
    for variant in variants:
        stem, entry = _stem(variant), variant.entry
        marks = {key: value for key, value in _written(variant).items() if key in telling[stem]}
        name = _joined(stem, marks)
        if name in methods:
            raise document.error(
                ("methods", variant.index),
                f'is a second method called "{name}". Remove one, or give each its own `name`.',
            )
        fixed = {key: value for key, value in marks.items() if key not in variant.method.swept}
        sweeps_rank = "rank" in variant.method.swept
        family = _joined((entry.name or entry.adapter) if sweeps_rank else stem, fixed)
        methods[name] = replace(variant.method, name=name, family=family)
    return list(methods.values())


def _stem(variant: Variant) -> str:
    entry = variant.entry
    shows_rank = "rank" in (variant.method.swept if entry.name else variant.method.options)
    return (entry.name or entry.adapter) + (f"-{entry.rank}" if shows_rank else "")


def _written(variant: Variant) -> dict[str, Any]:
    if variant.entry.name:
        return variant.method.swept
    written = variant.entry.model_dump(exclude_unset=True, exclude={"adapter", "rank"})
    swept_blocks = {key.partition(".")[0] for key in variant.method.swept}
    return {key: written[key] for key in written if key not in swept_blocks} | variant.method.swept


def _telling_settings(namesakes: list[dict[str, Any]]) -> set[str]:
    return {
        key
        for written in namesakes
        for key in written
        if key not in namesakes[0] or any(other.get(key) != written[key] for other in namesakes)
    } - {"rank"}


def _joined(stem: str, marks: dict[str, Any]) -> str:
    return " ".join([stem, *(f"{_SHORT.get(k, k)}={_shown(v)}" for k, v in marks.items())])


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{_shown(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def picked_by(name: str, methods: Sequence[Method]) -> list[Method]:
    """The method with this name, or else those of this sweep, or else those of this adapter."""
    return (
        [method for method in methods if method.name == name]
        or [method for method in methods if name in (method.family, method.name.split(" ")[0])]
        or [method for method in methods if method.adapter == name]
    )


def new_entry(name: str, document: Document, methods: Sequence[Method]) -> dict[str, Any]:
    """The entry for a `--method` like `lora-8` that the experiment lacks.

    It keeps the settings of the experiment's first unnamed method with that adapter.
    """
    match = re.fullmatch(r"([a-z]+)(?:-(\d+))?", name)
    if not match or match[1] not in ADAPTERS:
        known = dict.fromkeys([*(method.name for method in methods), *ADAPTERS])
        raise InputError(f'--method: there is no "{name}". {suggest(name, known)}')
    like = (e for e in document.values["methods"] if isinstance(e, dict) and "name" not in e)
    entry = next((plain(e) for e in like if entry_name(e) == match[1]), {"adapter": match[1]})
    return entry | ({"rank": int(match[2])} if match[2] else {})
