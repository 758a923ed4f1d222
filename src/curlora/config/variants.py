"""Expand each method's sweeps into variants, resolve their settings, and check that they fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import prod
from operator import or_
from typing import Any

from curlora.config.document import Document, Key
from curlora.config.methods import Method, MethodEntry, UsersEntry, entry_class
from curlora.config.schema import ExperimentFile
from curlora.config.tasks import TaskConfig
from curlora.config.training import TrainingConfig, training_layers
from curlora.errors import suggest

MAX_RUNS = 10_000

Choice = dict[Key, Any]
"""One value for each sweep."""


Layers = dict[str, dict[Key, dict[str, Any]]]
"""For each task, the blocks of training settings that apply, by their keys, weakest first."""


@dataclass(frozen=True)
class Variant:
    """One method with one value chosen for each sweep. It has no name yet."""

    entry: MethodEntry
    method: Method
    layers: Layers


def expand(document: Document, tasks: list[TaskConfig], entries: Iterable[int]) -> list[Variant]:
    """Return a variant for each combination of swept values, for each of the given methods.

    Combinations that resolve to the same settings give only one variant.

    Args:
        document: The experiment, with the command line laid over it.
        tasks: Its validated tasks.
        entries: The positions of the methods to expand.
    """
    sweeps = find_sweeps(document)
    grids = {
        index: {k: values for k, values in sweeps.items() if k[0] != "methods" or k[1] == index}
        for index in entries
    }
    refuse_large_grid(document, sum(prod(map(len, grid.values())) for grid in grids.values()))
    variants: list[Variant] = []
    for index, grid in grids.items():
        # A shared sweep that does not affect this method, such as a rate for `frozen`, repeats it.
        distinct: dict[str, Variant] = {}
        for choice in choices(grid):
            variant = _build_variant(document, index, choice, tasks)
            method = variant.method
            distinct.setdefault(
                repr((method.settings(), method.strategies, method.start_from, method.update)),
                variant,
            )
        variants += _without_constant_sweeps(list(distinct.values()))
    return variants


def _build_variant(
    document: Document, index: int, choice: Choice, tasks: list[TaskConfig]
) -> Variant:
    """Validate and resolve the method at `index`, with the sweep values in `choice`."""
    key = ("methods", index)
    names = [task.name for task in tasks]
    written = chosen(document.at(key) or {}, choice, key)
    entry = document.validate(entry_class(written), written, key)
    unknown = entry.tasks.keys() - set(names)
    if unknown:
        name = next(iter(unknown))
        raise document.error((*key, "tasks", name), f"is not a task. {suggest(name, names)}")
    layers = read_layers(document, choice, tasks, index, entry.training())
    method = Method(
        adapter=entry.adapter,
        options=entry.options(),
        training=merge_layers(layers),
        unused_settings={task.name: task.unused_training() for task in tasks},
        swept={
            _sweep_label(at, entry, names): value.__name__ if isinstance(value, type) else value
            for at, value in choice.items()
        },
        strategies=entry.strategies(),
        start_from=entry.start_from,
        entry=index,
        update=entry.update if isinstance(entry, UsersEntry) else None,
    )
    return Variant(entry, method, layers)


def read_layers(
    document: Document, choice: Choice, tasks: list[TaskConfig], method: int, own: dict[str, Any]
) -> Layers:
    """Return, for each task, the validated blocks of training settings that apply to a method.

    Args:
        document: The experiment, with the command line's overrides.
        choice: The value of each sweep.
        tasks: The experiment's validated tasks.
        method: The method's position in `methods`.
        own: The training settings in the method's entry, already validated.
    """

    def block(key: Key) -> dict[str, Any]:
        if key == ("methods", method):
            return own
        values = chosen(document.at(key) or {}, choice, key)
        return document.validate(TrainingConfig, values, key).given()

    return {
        task.name: {key: block(key) for key in training_layers(method, position, task.name)}
        for position, task in enumerate(tasks)
    }


def merge_layers(layers: Layers) -> dict[str, TrainingConfig]:
    """Merge each task's `layers` of settings into one `TrainingConfig`. Later layers win."""
    return {task: TrainingConfig(**reduce(or_, blocks.values())) for task, blocks in layers.items()}


def choices(sweeps: dict[Key, list[Any]]) -> Iterator[Choice]:
    """Yield every combination of the values in `sweeps`, as one value for each key path."""
    return (dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values()))


def find_sweeps(document: Document) -> dict[Key, list[Any]]:
    """Return the values of every `{sweep: [...]}` in the document, by key path.

    Raises `InputError` for a sweep that is empty, repeats a value, or is on a setting that cannot
    be swept.
    """
    sweeps = dict(_walk_sweeps(document.values, ()))
    for key, values in sweeps.items():
        if not (key[0] in ("methods", "training") or (key[0] == "tasks" and "training" in key)):
            raise document.error(
                key, "only a method's settings and training settings can sweep. Give one value."
            )
        if not isinstance(values, list) or not values:
            raise document.error(key, "a sweep needs a list of values, like `{sweep: [8, 16]}`.")
        if any(value in values[:index] for index, value in enumerate(values)):
            raise document.error(key, "the sweep has a value twice. Remove one.")
    return sweeps


def _walk_sweeps(value: Any, at: Key) -> Iterator[tuple[Key, Any]]:
    """Yield the key path and values of each sweep nested in `value`, whose key path is `at`."""
    if isinstance(value, dict) and list(value) == ["sweep"] and at:
        yield at, value["sweep"]
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for part, item in items:
            yield from _walk_sweeps(item, (*at, part))


def chosen(value: Any, choice: Choice, at: Key = ()) -> Any:
    """Return `value`, whose key path is `at`, with each sweep replaced by its value in `choice`."""
    if at in choice:
        return choice[at]
    if not any(key[: len(at)] == at for key in choice):
        return value
    if isinstance(value, dict):
        return {part: chosen(item, choice, (*at, part)) for part, item in value.items()}
    return [chosen(item, choice, (*at, index)) for index, item in enumerate(value)]


def refuse_large_grid(document: Document, runs: int) -> None:
    """Raise `InputError`, located in `document`, if the number of `runs` is above `MAX_RUNS`."""
    if runs > MAX_RUNS:
        raise document.error(
            ("methods",), f"this makes {runs:,} runs, and the limit is {MAX_RUNS:,}. Sweep less."
        )


def _sweep_label(key: Key, entry: MethodEntry, tasks: list[str]) -> str:
    """Return a swept setting's shortest unambiguous name."""
    match key:
        case ("tasks", int(position), "training", setting):
            return f"{tasks[position]}.{setting}"
        case ("methods", _, "strategy", int(position), *parts) if parts:
            return ".".join(map(str, [entry.strategy[position].name, *parts]))
        case ("methods", _, "strategy", str(setting), *parts):
            return ".".join(map(str, [entry.strategy[0].name, setting, *parts]))
        case ("methods", _, "tasks", *parts) | ("methods", _, *parts) | (_, *parts):
            return ".".join(map(str, parts))
    raise AssertionError(key)


def _without_constant_sweeps(variants: list[Variant]) -> Iterator[Variant]:
    """Yield the variants, without the `swept` entries whose value is the same in all of them."""
    first = variants[0].method.swept
    varied = [key for key in first if any(v.method.swept[key] != first[key] for v in variants)]
    for variant in variants:
        swept = {key: variant.method.swept[key] for key in varied}
        yield replace(variant, method=replace(variant.method, swept=swept))


def refuse_unused_settings(document: Document, methods: Iterable[tuple[Method, Layers]]) -> None:
    """Raise `InputError` for a training setting that has no effect on any run.

    The top-level `training` block holds defaults, which tasks and methods are free not to need. A
    setting there is an error only if another setting switches it off.

    Args:
        document: The experiment, which locates the error.
        methods: Each resolved method, with the blocks of settings that it was merged from.
    """
    reasons: dict[Key, str] = {}
    used: set[Key] = set()
    for method, by_task in methods:
        unused = method.spec.unused_training
        for task, layers in by_task.items():
            training = method.training[task]
            switched_off = training.unused_settings()
            for at, layer in layers.items():
                for setting, value in layer.items():
                    key = (*at, setting)
                    if setting in switched_off:
                        reasons[key] = switched_off[setting]
                    elif setting in method.unused_settings[task] and at != ("training",):
                        reasons[key] = method.unused_settings[task][setting]
                    elif getattr(training, setting) != value and at[0] == "methods":
                        reasons[key] = "every task sets its own"
                    elif setting in unused and at[0] == "methods":
                        reasons[key] = f"`{method.adapter}` does not use it"
                    else:
                        used.add(key)
    for key, reason in reasons.items():
        if key not in used and not _switched_off_by_command_line(document, key):
            raise document.error(key, f"has no effect, since {reason}. Remove it.")


def _switched_off_by_command_line(document: Document, key: Key) -> bool:
    """Return whether a `--set` may be the reason that the file's setting at `key` is unused.

    That is not an error, since `--set` has no way to remove a setting from the file.
    """
    switches = ("schedule", "warmup_steps", "readout", "head_init", "watch", "format", "prompt")
    overridden = document.overridden
    return key not in overridden and any(other[-1] in switches for other in overridden)


def incompatibility(method: Method, file: ExperimentFile) -> str | None:
    """Return why `method` cannot work with the tasks or model in `file`, or None if it can."""
    heads = [task.head_name for task in file.tasks for _ in task.step_names if task.spec.has_head]
    shares_head = len(set(heads)) < len(heads)
    if method.spec.trains_all_weights and file.model.quantize:
        return (
            f"`{method.adapter}` cannot train quantised weights. Remove `model.quantize`, or this "
            "method."
        )
    for spec in method.strategy_specs:
        name = f"`{spec.name}`"
        if spec.isolates_tasks and shares_head:
            return f"{name} keeps tasks apart, and some share a head. Remove it, or their `head`."
        if spec.needs_shared_weights and not (method.spec.changes_model or shares_head):
            return (
                f"{name} has no effect on `{method.adapter}` unless tasks share a head. Remove it."
            )
    return None
