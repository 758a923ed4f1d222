"""`{sweep: [a, b]}` in place of a value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from curlora.config.document import Document, Key, child
from curlora.config.methods import Method, MethodEntry
from curlora.config.schema import ExperimentFile
from curlora.config.tasks import TaskConfig
from curlora.config.training import INPUT_SETTINGS, TrainingConfig
from curlora.errors import suggest

Choice = dict[Key, Any]
"""One value for each sweep."""


def find_sweeps(document: Document) -> dict[Key, list[Any]]:
    sweeps = dict(_sweeps(document.values, ()))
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


def _sweeps(value: Any, at: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict) and list(value) == ["sweep"] and at:
        yield at, value["sweep"]
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sweeps(item, (*at, part))


def choices(sweeps: dict[Key, list[Any]]) -> Iterator[Choice]:
    return (dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values()))


def chosen(value: Any, choice: Choice, at: Key = ()) -> Any:
    """`value`, found at the key `at`, with each sweep replaced by its chosen value."""
    if at in choice:
        return choice[at]
    if not any(key[: len(at)] == at for key in choice):
        return value
    if isinstance(value, dict):
        return {part: chosen(item, choice, (*at, part)) for part, item in value.items()}
    return [chosen(item, choice, (*at, index)) for index, item in enumerate(value)]


MAX_RUNS = 10_000


@dataclass(frozen=True)
class Variant:
    """One method of one sweep, not yet named."""

    index: int
    entry: MethodEntry
    method: Method
    layers: dict[str, dict[Key, dict[str, Any]]]
    """For each task, the blocks of training settings by their keys, weakest first."""


def expand(
    document: Document, sweeps: dict[Key, list[Any]], tasks: list[TaskConfig]
) -> list[Variant]:
    grids = [
        {key: values for key, values in sweeps.items() if key[0] != "methods" or key[1] == index}
        for index in range(len(document.values["methods"]))
    ]
    refuse_large_grid(document, sum(prod(map(len, grid.values())) for grid in grids))
    variants: list[Variant] = []
    for index, grid in enumerate(grids):
        # A shared sweep that does not touch this method, as a rate does not `frozen`, repeats it.
        distinct: dict[str, Variant] = {}
        for choice in choices(grid):
            variant = _resolve(document, index, choice, tasks)
            method = variant.method
            distinct.setdefault(
                repr((method.settings(), method.strategies, method.start_from)), variant
            )
        variants += _without_idle_sweeps(list(distinct.values()))
    return variants


def refuse_large_grid(document: Document, runs: int) -> None:
    if runs > MAX_RUNS:
        raise document.error(
            ("methods",), f"this makes {runs:,} runs, and the limit is {MAX_RUNS:,}. Sweep less."
        )


def _resolve(document: Document, index: int, choice: Choice, listed: list[TaskConfig]) -> Variant:
    tasks = [task.name for task in listed]

    def block(*key: str | int) -> Any:
        value = document.values
        for part in key:
            value = child(value, part)
        return chosen({} if value is None else value, choice, key)

    def training(*key: str | int) -> dict[str, Any]:
        return document.validate(TrainingConfig, block(*key), key).given()

    entry = document.validate(MethodEntry, block("methods", index), ("methods", index))
    for name in entry.tasks.keys() - set(tasks):
        raise document.error(
            ("methods", index, "tasks", name), f"is not a task. {suggest(name, tasks)}"
        )
    layers: dict[str, dict[Key, dict[str, Any]]] = {
        task: {
            ("training",): training("training"),
            ("methods", index): entry.training(),
            ("tasks", position, "training"): training("tasks", position, "training"),
            ("methods", index, "tasks", task): entry.tasks.get(task, TrainingConfig()).given(),
        }
        for position, task in enumerate(tasks)
    }
    resolved = {
        task: TrainingConfig(
            **{key: value for layer in blocks.values() for key, value in layer.items()}
        )
        for task, blocks in layers.items()
    }
    swept = {_label(key, entry, tasks): _shown(value) for key, value in choice.items()}
    method = Method(
        "",
        "",
        entry.adapter,
        entry.options(),
        resolved,
        swept,
        entry.strategies(),
        entry.start_from,
        {task.name: _idle_on(task) for task in listed},
    )
    return Variant(index, entry, method, layers)


def _idle_on(task: TaskConfig) -> dict[str, str]:
    """The training settings that this task leaves without effect, each with the reason."""
    idle = {}
    if not task.spec.has_head:
        of_heads = (key for key in TrainingConfig.model_fields if key.startswith("head_"))
        idle = dict.fromkeys([*of_heads, "readout", "padding_side"], f"{task.name} has no head")
    if task.prompt or task.messages:
        idle["pair_separator"] = f"{task.name} joins its texts in its prompt"
    if task.watch:
        learning = TrainingConfig.model_fields.keys() - INPUT_SETTINGS
        idle |= dict.fromkeys(learning, f"{task.name} is only watched")
    return idle


def _shown(value: Any) -> Any:
    return value.__name__ if isinstance(value, type) else value


def _label(key: Key, entry: MethodEntry, tasks: list[str]) -> str:
    """A swept setting's shortest unambiguous name."""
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


def _without_idle_sweeps(variants: list[Variant]) -> Iterator[Variant]:
    first = variants[0].method.swept
    varied = [key for key in first if any(v.method.swept[key] != first[key] for v in variants)]
    for variant in variants:
        swept = {key: variant.method.swept[key] for key in varied}
        yield replace(variant, method=replace(variant.method, swept=swept))


def refuse_idle_settings(document: Document, variants: list[Variant]) -> None:
    """Refuse a training setting that no run would feel.

    The top `training` block holds defaults, which tasks and methods are free not to need; there,
    only a setting that another one switches off counts.
    """
    reasons: dict[Key, str] = {}
    used: set[Key] = set()
    for variant in variants:
        unused = variant.method.spec.unused_training
        for task, layers in variant.layers.items():
            training = variant.method.training[task]
            idle = training.idle_settings()
            for at, layer in layers.items():
                for setting, value in layer.items():
                    key = (*at, setting)
                    if setting in idle:
                        reasons[key] = idle[setting]
                    elif setting in variant.method.unused_settings[task] and at != ("training",):
                        reasons[key] = variant.method.unused_settings[task][setting]
                    elif getattr(training, setting) != value and at[0] == "methods":
                        reasons[key] = "every task sets its own"
                    elif setting in unused and at[0] == "methods":
                        reasons[key] = f"`{variant.entry.adapter}` does not use it"
                    else:
                        used.add(key)
    for key, reason in reasons.items():
        if key not in used and not _idled_by_command_line(document, key):
            raise document.error(key, f"has no effect, since {reason}. Remove it.")


def _idled_by_command_line(document: Document, key: Key) -> bool:
    """`--set` may switch off what the file sets, and has no way to remove it."""
    switches = ("schedule", "warmup_steps", "readout", "head_init", "watch", "format", "prompt")
    overridden = document.overridden
    return key not in overridden and any(other[-1] in switches for other in overridden)


def refuse_misfits(document: Document, file: ExperimentFile, variants: list[Variant]) -> None:
    for variant in variants:
        if problem := _misfit(variant.method, file):
            raise document.error(("methods", variant.index), problem)


def _misfit(method: Method, file: ExperimentFile) -> str | None:
    heads = [task.head_name for task in file.tasks if task.spec.has_head]
    shares_head = len(set(heads)) < len(heads)
    in_words = [task.name for task in file.tasks if not (task.spec.has_head or task.watch)]
    if method.spec.trains_all_weights and file.model.quantize:
        return (
            f"`{method.adapter}` cannot train quantised weights. Remove `model.quantize`, or this "
            "method."
        )
    for spec in method.strategy_specs:
        name = f"`{spec.name}`"
        if spec.needs_heads and in_words:
            return (
                f"{name} keeps the outputs of heads, and {in_words[0]} has none. Use `replay` or "
                "`anchor` for tasks that answer in words."
            )
        if spec.isolates_tasks and shares_head:
            return f"{name} keeps tasks apart, and some share a head. Remove it, or their `head`."
        if spec.needs_shared_weights and not (method.spec.changes_model or shares_head):
            return (
                f"{name} has no effect on `{method.adapter}` unless tasks share a head. Remove it."
            )
    return None
