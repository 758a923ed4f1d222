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
from curlora.config.variants import (
    choices,
    chosen,
    expand,
    find_sweeps,
    merge_layers,
    misfit,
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
        shard = "-shard-{}-of-{}".format(*self.shard) if self.shard else ""
        return self.document.name + shard

    def sharded(self, shard: str | None) -> "Experiment":
        """Keep share `I/N` of the runs. I may count from 0 or 1, since 0 and N are one share."""
        if shard is None:
            return self
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if not match or not int(match[1]) <= int(match[2]) > 0:
            raise InputError(f"--shard {shard}: write it as I/N with I at most N, like 2/8.")
        if int(match[2]) > len(self.runs):
            raise InputError(f"--shard {shard}: there are only {len(self.runs)} runs. Use fewer.")
        return replace(self, shard=(int(match[1]), int(match[2])))

    @property
    def model(self) -> ModelSettings:
        return self.file.model

    @property
    def tasks(self) -> list[TaskConfig]:
        """The tasks as they are trained. `file.tasks` has those that are split by class whole."""
        return [step for task in self.file.tasks for step in task.steps()]

    @property
    def texts(self) -> list[TextConfig]:
        return self.file.perplexity

    @property
    def runs(self) -> list[Run]:
        grid = [
            (method, seed, number, order)
            for seed in self.file.seeds
            for number, order in enumerate(self.orders)
            for method in self.methods
            if number == 0 or not method.is_joint  # which has no order
        ]
        runs = [Run(*cell, position) for position, cell in enumerate(grid)]
        if self.shard is None:
            return runs
        # The controls cost little, so they are dealt out after the runs that take the time.
        dealt = sorted(runs, key=lambda run: not run.method.spec.changes_model)
        index, count = self.shard
        return sorted(dealt[(index - 1) % count :: count], key=lambda run: run.position)


def load_experiment(
    source: ExperimentSource,
    *,
    model: str | PathLike[str] | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Experiment:
    """Read and `resolve` an experiment. The arguments are those of `curlora.run`."""
    return resolve(open_document(source), Overrides(model, seeds, overrides or {}), methods)


def resolve(document: Document, overrides: Overrides, methods: Sequence[str] = ()) -> Experiment:
    """Validate an experiment and settle every setting, so that no later code needs to.

    Args:
        document: The experiment as written. It is not changed.
        overrides: The command line's settings.
        methods: Every `--method`. One that the experiment lacks is added. By default all.
    Returns:
        The experiment, with its sweeps expanded and its methods named.
    """
    document = overrides.over(document)
    file, entries = _validate(document), document.values["methods"]
    variants = expand(document, file.tasks, range(len(entries)))
    named = name_methods(document, variants)
    wanted, argument = (methods, "--method") if methods else (file.only, "`only`")
    for name in wanted:
        if not _picked([name], named):
            document.overridden["methods", len(entries)] = f"{argument} {name}"
            entries.append(new_entry(name, argument, document, named))
            variants += expand(document, file.tasks, [len(entries) - 1])
            named = name_methods(document, variants)
    refuse_unused_settings(document, ((each.method, each.layers) for each in variants))
    for method in named:
        if problem := misfit(method, file):
            raise document.error(("methods", method.entry), problem)

    selected = [_by_step(method, file.tasks) for method in _picked(wanted, named) or named]
    trained = [name for task in file.tasks for name in task.step_names if not task.watch]
    orders = task_orders(document, file.orders, trained, file.data_seed)
    refuse_large_grid(document, len(selected) * len(file.seeds) * len(orders))
    return Experiment(document, file, selected, orders, is_selection=len(selected) < len(named))


def resolve_for_scoring(document: Document, overrides: Overrides) -> Experiment:
    """Resolve an experiment whose tasks only score weights that were trained elsewhere.

    Its methods, seeds and orders are dropped. The one method left holds what each task shows the
    model, such as `max_length`.

    Args:
        document: The experiment as written. It is not changed.
        overrides: The command line's settings.
    """
    for dotted in overrides.settings:
        if dotted.partition(".")[0] in _TRAINING_ONLY:
            raise InputError(f"--set {dotted}: has no effect, since nothing is trained. Remove it.")
    document = overrides.over(document)
    document.values = {k: v for k, v in document.values.items() if k not in _TRAINING_ONLY}
    file, sweeps = _validate(document), find_sweeps(document)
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


def _by_step(method: Method, tasks: list[TaskConfig]) -> Method:
    """Give each step of a task that is split by class the settings of the whole."""
    wholes = {name: task.name for task in tasks for name in task.step_names}
    return replace(
        method,
        training={name: method.training[whole] for name, whole in wholes.items()},
        unused_settings={name: method.unused_settings[whole] for name, whole in wholes.items()},
    )


def _picked(names: Sequence[str], methods: list[Method]) -> list[Method]:
    known = {method.name: (method.family, method.settings()) for method in methods if names}
    picked = {found for name in names for found in matching_methods(name, known)}
    return [method for method in methods if method.name in picked]


def file_name(name: str) -> str:
    """Return a name that is safe on every file system, and that no other name maps to."""
    safe = re.sub(r"[^a-z0-9+_-]+", "-", name.lower()).strip("-")[:48]
    return safe if safe == name else f"{safe or 'x'}.{digest(name)[:6]}"


def task_orders(
    document: Document, orders: str | int | list[list[str]], tasks: list[str], seed: int
) -> list[tuple[str, ...]]:
    """Resolve `orders` into lists of tasks. For `all` or a number, the written order is first."""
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
    found, draw = {tuple(tasks): None}, random.Random(seed)
    while len(found) < count:
        found.setdefault(tuple(draw.sample(tasks, len(tasks))))
    return list(found)
