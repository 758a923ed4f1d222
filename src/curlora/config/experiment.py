"""The validated experiment, and the runs that it makes."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from curlora.config.document import Document, open_document, plain, resolve_preset_paths
from curlora.config.methods import Method
from curlora.config.naming import name_methods, new_entry, picked_by
from curlora.config.overrides import apply_overrides
from curlora.config.schema import ExperimentFile, ModelSettings
from curlora.config.sources import TextConfig
from curlora.config.tasks import TaskConfig
from curlora.config.variants import (
    chosen,
    expand,
    find_sweeps,
    refuse_idle_settings,
    refuse_large_grid,
    refuse_misfits,
)
from curlora.errors import InputError
from curlora.hashing import digest

ExperimentSource = str | PathLike[str] | Mapping[str, Any]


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


def file_name(name: str) -> str:
    """A name that is safe on every file system, and that no other name maps to."""
    safe = re.sub(r"[^a-z0-9+_-]+", "-", name.lower()).strip("-")[:48]
    return safe if safe == name else f"{safe or 'x'}.{digest(name)[:6]}"


@dataclass(frozen=True)
class Experiment:
    document: Document
    file: ExperimentFile
    methods: list[Method]
    orders: list[tuple[str, ...]]
    shard: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        shard = "-shard-{}-of-{}".format(*self.shard) if self.shard else ""
        return self.document.name + shard

    def sharded(self, shard: str | None) -> "Experiment":
        """Share `I/N` of the runs. I may count from 0 or from 1, since 0 and N are one share."""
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
        return self.file.tasks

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
    document = open_document(source)
    if model is not None:
        _replace_model(document, fspath(model))
    if len(seeds):
        document.values["seeds"] = plain(list(seeds))
        document.overridden["seeds",] = "--seed"
    apply_overrides(document, overrides or {})
    resolve_preset_paths(document)
    _add_missing_methods(document, methods)
    file, all_methods = _resolve(document)
    kept = {method.name for name in methods for method in picked_by(name, all_methods)}
    selected = [method for method in all_methods if method.name in kept or not methods]
    trained = [task.name for task in file.tasks if not task.watch]
    orders = task_orders(document, file.orders, trained, file.data_seed)
    refuse_large_grid(document, len(selected) * len(file.seeds) * len(orders))
    return Experiment(document, file, selected, orders)


def _resolve(document: Document) -> tuple[ExperimentFile, list[Method]]:
    sweeps = find_sweeps(document)
    first = {key: values[0] for key, values in sweeps.items()}
    file = document.validate(ExperimentFile, chosen(document.values, first))
    variants = expand(document, sweeps, file.tasks)
    refuse_idle_settings(document, variants)
    refuse_misfits(document, file, variants)
    return file, name_methods(document, variants)


def _replace_model(document: Document, name: str) -> None:
    written = document.values.get("model")
    kept = written if isinstance(written, dict) else {}
    # A revision, and trust in remote code, were given for the other model.
    kept = {key: kept[key] for key in kept if key not in ("revision", "trust_remote_code")}
    is_folder = Path(name).expanduser().is_dir()
    location = str(Path(name).expanduser().absolute()) if is_folder else name
    document.values["model"] = kept | {"name": location}
    document.overridden["model", "name"] = "--model"


def _add_missing_methods(document: Document, names: Sequence[str]) -> None:
    for name in names:
        _, known = _resolve(document)
        entries = document.values["methods"]
        if not picked_by(name, known):
            document.overridden["methods", len(entries)] = f"--method {name}"
            entries.append(new_entry(name, document, known))


def task_orders(
    document: Document, orders: str | int | list[list[str]], tasks: list[str], seed: int
) -> list[tuple[str, ...]]:
    """For `all` or a number, the order as written comes first."""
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
