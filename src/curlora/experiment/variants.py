"""From the methods as written to the methods that run: sweeps expanded, settings resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from curlora.errors import suggest
from curlora.experiment.document import Document, Key, child
from curlora.experiment.methods import ADAPTERS, Method, MethodEntry
from curlora.experiment.sweeps import Choice, choices, chosen
from curlora.experiment.tasks import Task
from curlora.experiment.training import INPUT_SETTINGS, Training

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Variant:
    """One method of one sweep, not yet named."""

    index: int
    entry: MethodEntry
    method: Method
    layers: dict[str, dict[Key, dict[str, Any]]]
    """For each task, the blocks of training settings by their keys, weakest first."""


def expand(document: Document, sweeps: dict[Key, list[Any]], tasks: list[Task]) -> list[Variant]:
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


def _resolve(document: Document, index: int, choice: Choice, listed: list[Task]) -> Variant:
    tasks = [task.name for task in listed]

    def block(*key: str | int) -> Any:
        value = document.values
        for part in key:
            value = child(value, part)
        return chosen({} if value is None else value, choice, key)

    def training(*key: str | int) -> dict[str, Any]:
        return document.validate(Training, block(*key), key).given()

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
            ("methods", index, "tasks", task): entry.tasks.get(task, Training()).given(),
        }
        for position, task in enumerate(tasks)
    }
    resolved = {
        task: Training(**{key: value for layer in blocks.values() for key, value in layer.items()})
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


def _idle_on(task: Task) -> dict[str, str]:
    """The training settings that this task leaves without effect, each with the reason."""
    idle = {}
    if task.format != "head":
        of_heads = (key for key in Training.model_fields if key.startswith("head_"))
        idle = dict.fromkeys([*of_heads, "readout", "padding_side"], f"{task.name} has no head")
    if task.prompt or task.messages:
        idle["pair_separator"] = f"{task.name} joins its texts in its prompt"
    if task.watch:
        learning = Training.model_fields.keys() - INPUT_SETTINGS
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
        unused = ADAPTERS[variant.entry.adapter].unused_training
        for task, layers in variant.layers.items():
            training = variant.method.training[task]
            idle = training.idle_settings()
            for at, layer in layers.items():
                for setting, value in layer.items():
                    key = (*at, setting)
                    if setting in idle:
                        reasons[key] = idle[setting]
                    elif setting in variant.method.idle[task] and at != ("training",):
                        reasons[key] = variant.method.idle[task][setting]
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
