"""Generate the names of an experiment's methods, and match `--method` against them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from curlora.config.document import Document, plain_copy
from curlora.config.methods import Method
from curlora.config.specs import ADAPTERS, CORDA
from curlora.config.strategies import PlugIn
from curlora.config.user_code.classes import names_users_class, without_files
from curlora.config.variants import Variant
from curlora.errors import InputError, suggest

_ABBREVIATIONS = {"learning_rate": "lr", "head_learning_rate": "head_lr"}


def name_methods(document: Document, variants: list[Variant]) -> list[Method]:
    """Return each variant's `Method`, with its `name` and `family` filled in.

    A name such as `lora-8 lr=0.001` gives the adapter, rank and strategies, and then the settings
    that differ between methods that share those. Raises `InputError` if two names are the same.

    Args:
        document: The experiment, which locates errors.
        variants: All of the experiment's methods, with their sweeps expanded.
    """
    same_stem = defaultdict(list)
    for variant in variants:
        same_stem[_stem(variant)].append(_name_settings(variant))
    distinguishing = {stem: _differing_keys(written) for stem, written in same_stem.items()}
    methods: dict[str, Method] = {}
    for variant in variants:
        stem = _stem(variant)
        labels = {
            key: value
            for key, value in _name_settings(variant).items()
            if key in distinguishing[stem]
        }
        name = _format_name(stem, labels)
        if name in methods:
            raise document.error(
                ("methods", variant.method.entry),
                f'is a second method called "{name}". Remove one, or give each its own `name`.',
            )
        swept = variant.method.swept
        fixed = {key: value for key, value in labels.items() if key not in swept}
        family = _format_name(_stem(variant, with_rank="rank" not in swept), fixed)
        methods[name] = replace(variant.method, name=name, family=family)
    return list(methods.values())


def _stem(variant: Variant, with_rank: bool = True) -> str:
    """Return the first word of a method's name, such as `lora-8+replay`, or the user's `name`.

    The rank is added to a user's `name` only if it is swept, and never if `with_rank` is false.
    """
    entry, method = variant.entry, variant.method
    settings = method.options | method.arguments
    shows_rank = with_rank and "rank" in (method.swept if entry.name else settings)
    suffix = f"-{_format_value(settings.get('rank', entry.rank))}" if shows_rank else ""
    if entry.name:
        return entry.name + suffix
    adapter = str(entry.config.get("peft_type", "")).lower() or entry.adapter
    if method.spec is CORDA:
        adapter = "corda"
    return "+".join([adapter + suffix, *(strategy.name for strategy in method.strategies)])


def _name_settings(variant: Variant) -> dict[str, Any]:
    """Return the settings that may appear in a method's name, nested ones as `block.key`.

    These are the explicit and the swept settings or, if the user named the method, only the swept.
    """
    entry, swept = variant.entry, variant.method.swept
    if entry.name:
        return swept
    nested = {"config": entry.config} | {
        name: training.given() for name, training in entry.tasks.items()
    }
    for strategy in entry.strategy:
        summary = strategy.options() | strategy.summary()  # the summary leaves some defaults out
        given = strategy.options() if isinstance(strategy, PlugIn) else strategy.given()
        nested[strategy.name] = {key: summary[key] for key in given if key != "name"}
    flat = entry.given()
    for key in ("adapter", "rank", "config", "strategy", "tasks", "update"):
        flat.pop(key, None)
    flat |= variant.method.arguments
    if entry.start_from:
        flat["start_from"] = "/".join(entry.start_from.parts[-2:])
    for block, settings in nested.items():
        for key, value in settings.items():
            flat[f"{block}.{key}"] = value
    return flat | {key: value for key, value in swept.items() if key != "strategy"}


def _differing_keys(same_stem: list[dict[str, Any]]) -> set[str]:
    """Return the settings, other than `rank`, that differ between methods with the same stem."""
    keys = set()
    for settings in same_stem:
        for key, value in settings.items():
            if key not in same_stem[0] or any(other.get(key) != value for other in same_stem):
                keys.add(key)
    return keys - {"rank"}


def _format_name(stem: str, labels: dict[str, Any]) -> str:
    """Return a method's name: the stem, followed by `key=value` for each of `labels`."""
    return " ".join(
        [stem, *(f"{_ABBREVIATIONS.get(k, k)}={_format_value(v)}" for k, v in labels.items())]
    )


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{_format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(_format_value, value))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def matching_methods(
    wanted: str, methods: Mapping[str, tuple[str | None, dict[str, Any]]]
) -> list[str]:
    """Return the method names that `--method` selects, in an experiment or a run folder.

    Four spellings are tried in order, and the first that matches any method decides: the full name,
    the sweep's family or the name's first word, the adapter with its strategies (`lora+replay`),
    and the adapter alone. The list is empty if nothing matches.

    Args:
        wanted: The argument of `--method`.
        methods: Each method's family and its `Method.settings()`, by name.
    """
    tiers: list[list[str]] = [[], [], [], []]
    for name, (family, settings) in methods.items():
        adapter = settings.get("adapter", "")
        with_strategies = "+".join(
            [adapter, *(each["name"] for each in settings.get("strategy") or ())]
        )
        spellings: tuple[list[Any], ...] = (
            [name],
            [family, name.split(" ")[0]],
            [with_strategies],
            [adapter],
        )
        for tier, accepted in zip(tiers, spellings, strict=True):
            if wanted in accepted:
                tier.append(name)
    return next(filter(None, tiers), [])


def new_entry(
    name: str, argument: str, document: Document, methods: Sequence[Method]
) -> dict[str, Any]:
    """Build a `methods` entry for a name like `lora-8` or `lora+replay` that the file lacks.

    The entry copies the settings, except the strategies, of the experiment's first unnamed method
    with that adapter. Raises `InputError` if the name does not start with a known adapter.

    Args:
        name: The requested method.
        argument: Where the name was given, such as "--method", for the error message.
        document: The experiment.
        methods: The experiment's methods, whose names the error message suggests.
    """
    match = re.fullmatch(r"([^+]+\.py:\w+|\w+)(?:-(\d+))?(?:\+(.+))?", name)
    adapters = {*ADAPTERS, *(method.adapter for method in methods)}
    if not match or not (match[1] in adapters or names_users_class(match[1])):
        known = dict.fromkeys([*(method.name for method in methods), *ADAPTERS])
        raise InputError(f'{argument}: there is no "{name}". {suggest(name, known)}')
    adapter, rank, strategies = match.groups()
    entry: dict[str, Any] = {"adapter": adapter}
    for other in document.values["methods"]:
        block = other if isinstance(other, dict) else {"adapter": other}
        written = block.get("adapter")
        if "name" not in block and adapter in (written, without_files(written)):
            entry = plain_copy(block)
            break
    entry.pop("strategy", None)
    if rank:
        entry["rank"] = int(rank)
    if strategies:
        entry["strategy"] = strategies.split("+")
    return entry
