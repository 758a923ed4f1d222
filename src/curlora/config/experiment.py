"""Resolve an experiment's settings, once, into the runs that it makes."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from os import PathLike
from typing import Any

from curlora.config.document import Document, open_document
from curlora.config.methods import Method
from curlora.config.naming import matching_methods, name_methods, new_entry
from curlora.config.overrides import Overrides
from curlora.config.schema import ExperimentFile, ModelSettings
from curlora.config.sources import TextConfig
from curlora.config.specs import EXTERNAL
from curlora.config.tasks import TaskConfig
from curlora.config.training import INPUT_SETTINGS
from curlora.config.user_code.classes import without_files
from curlora.config.variants import (
    choices,
    chosen,
    expand,
    find_sweeps,
    incompatibility,
    merge_layers,
    read_layers,
    refuse_large_grid,
    refuse_unused_settings,
)
from curlora.errors import InputError
from curlora.hashing import digest

ExperimentSource = str | PathLike[str] | Mapping[str, Any]


_TRAINING_ONLY = ("methods", "only", "seeds", "orders", "select", "dev", "refit_heads")


@dataclass(frozen=True)
class Run:
    """One method, one seed and one task order."""

    method: Method
    seed: int
    order: int
    tasks: tuple[str, ...]
    position: int

    @property
    def id(self) -> str:
        """The run's folder name, such as `lora-16-seed0` or `lora-16-seed0-order1`."""
        order = f"-order{self.order}" if self.order else ""
        return f"{file_name(self.method.name)}-seed{self.seed}{order}"


@dataclass(frozen=True)
class Experiment:
    """An experiment with every setting resolved.

    Args:
        document: The values as written, with the command line laid over them.
        file: The same, validated.
        methods: The methods to run.
        orders: The orders to train the tasks in.
        shard: `(I, N)` to run only share I of N.
        is_selection: Whether `methods` leaves out some that the document has.
    """

    document: Document
    file: ExperimentFile
    methods: list[Method]
    orders: list[tuple[str, ...]]
    shard: tuple[int, int] | None = None
    is_selection: bool = False

    @property
    def name(self) -> str:
        """The experiment's name, with a suffix such as `-shard-2-of-8` for a shard."""
        shard = "-shard-{}-of-{}".format(*self.shard) if self.shard else ""
        return self.document.name + shard

    def sharded(self, shard: str | None) -> "Experiment":
        """Return the experiment limited to the `shard` "I/N" of its runs, or unchanged for None.

        I may count from 0 or from 1, since 0 and N name the same shard.
        """
        if shard is None:
            return self
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if not match or int(match[2]) == 0 or int(match[1]) > int(match[2]):
            raise InputError(f"--shard {shard}: write it as I/N with I at most N, like 2/8.")
        index, count = map(int, match.groups())
        if count > len(self.runs):
            raise InputError(f"--shard {shard}: there are only {len(self.runs)} runs. Use fewer.")
        return replace(self, shard=(index, count))

    @property
    def model(self) -> ModelSettings:
        """The base model's settings."""
        return self.file.model

    @property
    def tasks(self) -> list[TaskConfig]:
        """The tasks, with each `split_by_class` task replaced by its steps.

        `file.tasks` has the tasks as they were written.
        """
        return [step for task in self.file.tasks for step in task.steps()]

    @property
    def texts(self) -> list[TextConfig]:
        """The texts that perplexity is measured on."""
        return self.file.perplexity

    @property
    def runs(self) -> list[Run]:
        """A run for each seed, task order and method; with `shard` set, only that shard's runs."""
        grid = [
            (method, seed, number, order)
            for seed in self.file.seeds
            for number, order in enumerate(self.orders)
            for method in self.methods
            if number == 0 or not method.is_joint  # joint training has no task order
        ]
        runs = [Run(*cell, position) for position, cell in enumerate(grid)]
        if self.shard is None:
            return runs
        # The controls cost little, so they are assigned after the runs that take the time.
        slowest_first = sorted(runs, key=lambda run: not run.method.spec.changes_model)
        index, count = self.shard
        return sorted(slowest_first[(index - 1) % count :: count], key=lambda run: run.position)


def load_experiment(
    source: ExperimentSource,
    *,
    model: str | PathLike[str] | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Experiment:
    """Read an experiment, apply the overrides, and return it validated and resolved.

    Args:
        source: An experiment file, a preset's name, or a mapping with the file's keys.
        model: A Hub id or a folder, in place of the experiment's model.
        methods: The names of the methods to run. By default all.
        seeds: Seeds in place of the experiment's.
        overrides: Settings by dotted key, as `--set` gives them.
    """
    return resolve(open_document(source), Overrides(model, seeds, overrides or {}), methods)


def resolve(document: Document, overrides: Overrides, methods: Sequence[str] = ()) -> Experiment:
    """Validate an experiment and resolve every setting, so that no later code needs to.

    Args:
        document: The experiment as written. It is not changed.
        overrides: The command line's settings.
        methods: Every `--method`. One that the experiment lacks is added. By default all.
    Returns:
        The experiment, with its sweeps expanded and its methods named.
    """
    document = overrides.over(document)
    file = _validate(document)
    entries = document.values["methods"]
    variants = expand(document, file.tasks, range(len(entries)))
    named = name_methods(document, variants)
    asked = methods or file.only
    wanted = list(map(without_files, asked))
    argument = "--method" if methods else "`only`"
    for name, plain_name in zip(asked, wanted, strict=True):
        if not _select_methods([plain_name], named):
            document.overridden["methods", len(entries)] = f"{argument} {name}"
            entries.append(new_entry(name, argument, document, named))
            variants += expand(document, file.tasks, [len(entries) - 1])
            named = name_methods(document, variants)
    refuse_unused_settings(document, ((each.method, each.layers) for each in variants))
    for method in named:
        problem = incompatibility(method, file)
        if problem:
            raise document.error(("methods", method.entry), problem)

    selected = [
        _expand_class_steps(method, file.tasks)
        for method in _select_methods(wanted, named) or named
    ]
    trained = [name for task in file.tasks for name in task.step_names if not task.watch]
    orders = task_orders(document, file.orders, trained, file.data_seed)
    refuse_large_grid(document, len(selected) * len(file.seeds) * len(orders))
    return Experiment(document, file, selected, orders, is_selection=len(selected) < len(named))


def resolve_for_scoring(document: Document, overrides: Overrides) -> Experiment:
    """Resolve an experiment whose tasks only score checkpoints that were trained elsewhere.

    The file's methods, seeds and orders are dropped. The returned experiment has one placeholder
    method, which holds each task's input settings, such as `max_length`.

    Args:
        document: The experiment as written. It is not changed.
        overrides: The command line's settings.
    """
    for dotted in overrides.settings:
        if dotted.partition(".")[0] in _TRAINING_ONLY:
            raise InputError(f"--set {dotted}: has no effect, since nothing is trained. Remove it.")
    document = overrides.over(document)
    document.values = {k: v for k, v in document.values.items() if k not in _TRAINING_ONLY}
    file = _validate(document)
    sweeps = find_sweeps(document)
    for index, task in enumerate(file.tasks):
        if task.spec.has_head:
            raise document.error(
                ("tasks", index),
                "needs a trained head, which these checkpoints lack. Set `format: label_words`, "
                "or give their predictions to `curlora score`.",
            )
    for key, values in sweeps.items():
        if key[-1] in INPUT_SETTINGS and len(values) > 1:
            raise document.error(
                key, "a sweep changes what the checkpoints are shown. Give one value."
            )
    layers = read_layers(document, next(choices(sweeps)), file.tasks, method=0, own={})
    unused = {task.name: task.unused_training() for task in file.tasks}
    method = Method(EXTERNAL.name, merge_layers(layers), unused, name=EXTERNAL.name)
    refuse_unused_settings(document, [(method, layers)])
    return Experiment(document, file, [method], orders=[])


def _validate(document: Document) -> ExperimentFile:
    """Validate the whole document, with each sweep at its first value."""
    first = next(choices(find_sweeps(document)))
    return document.validate(ExperimentFile, chosen(document.values, first))


def _expand_class_steps(method: Method, tasks: list[TaskConfig]) -> Method:
    """Return `method` with a `split_by_class` task's training settings copied to each step."""
    parent_tasks = {name: task.name for task in tasks for name in task.step_names}
    return replace(
        method,
        training={name: method.training[parent] for name, parent in parent_tasks.items()},
        unused_settings={
            name: method.unused_settings[parent] for name, parent in parent_tasks.items()
        },
    )


def _select_methods(names: Sequence[str], methods: list[Method]) -> list[Method]:
    """Return the methods that match any of the `--method` arguments `names`, in their order."""
    known = {method.name: (method.family, method.settings()) for method in methods if names}
    picked = {found for name in names for found in matching_methods(name, known)}
    return [method for method in methods if method.name in picked]


def file_name(name: str) -> str:
    """Convert `name` to a file name that is safe on every file system.

    A name that has to change gets a hash as a suffix, so that different names stay different.
    """
    safe = re.sub(r"[^a-z0-9+_-]+", "-", name.lower()).strip("-")[:48]
    return safe if safe == name else f"{safe or 'x'}.{digest(name)[:6]}"


def task_orders(
    document: Document, orders: str | int | list[list[str]], tasks: list[str], seed: int
) -> list[tuple[str, ...]]:
    """Return the task orders to run, each as a tuple of task names.

    Args:
        document: The experiment, which locates errors.
        orders: "all" for every permutation, a number of orders, or a list of them. For "all" or a
            number, the order in the file comes first.
        tasks: The names of the trained tasks, in the file's order.
        seed: Seeds the further orders that are drawn when `orders` is a number.
    """
    if isinstance(orders, list):
        for index, order in enumerate(orders):
            if sorted(order) != sorted(tasks):
                raise document.error(
                    ("orders", index), f"should name each trained task once: {', '.join(tasks)}."
                )
            if order in orders[:index]:
                raise document.error(("orders", index), "is there twice. Remove one.")
        return [tuple(order) for order in orders]
    possible = math.factorial(len(tasks))
    count = possible if isinstance(orders, str) else orders
    if count > possible:
        raise document.error(("orders",), f"{len(tasks)} tasks have only {possible}. Lower it.")
    refuse_large_grid(document, count)
    if isinstance(orders, str):
        return list(permutations(tasks))
    found = {tuple(tasks): None}  # a dict, as an ordered set
    rng = random.Random(seed)
    while len(found) < count:
        found.setdefault(tuple(rng.sample(tasks, len(tasks))))
    return list(found)
