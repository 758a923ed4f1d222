"""Load all the tasks and texts of an experiment."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import call
from pathlib import Path

from curlora.config import Experiment, TaskConfig, TextConfig
from curlora.config.strategies import StrategySettings
from curlora.config.tasks import ClassStep
from curlora.data.amendments import Amendment, amend_task, amended_classes, covering, latest_name
from curlora.data.class_steps import StepLoader
from curlora.data.encoders import refuse_other_notation
from curlora.data.examples import AbsentSplit, TaskData
from curlora.data.tasks import OtherNotationError, load_task
from curlora.data.texts import TextData, load_anchor_texts, load_text, window_size
from curlora.errors import InputError, suggest

DataDir = str | os.PathLike[str] | None
TaskLoader = Callable[[TaskConfig], TaskData]
TextLoader = Callable[[TextConfig], TextData]


@dataclass(frozen=True)
class Inputs:
    """An experiment's loaded data: its tasks, perplexity texts and anchor texts.

    Args:
        tasks: Each task's splits, by the task's name.
        texts: The texts that perplexity is measured on, by title.
        anchors: The general texts that `anchor` strategies train on.
        known_classes: The classes of the model's existing classification head, if the first task
            continues training that head.
        refits_heads: Whether tasks with a head are also scored with a newly fitted head.
        other_notices: The notices from reading the experiment file and the anchor texts.
        amendments: The corrections that the run folder holds. `tasks` has them applied.
    """

    tasks: dict[str, TaskData]
    texts: dict[str, TextData]
    anchors: dict[str, str] = field(default_factory=dict)  # by the `repr` of their settings
    known_classes: list[str] = field(default_factory=list)
    refits_heads: bool = False
    other_notices: tuple[str, ...] = ()
    amendments: Sequence[Amendment] = ()

    @property
    def continued_head(self) -> str | None:
        """The name of the head that is initialised from the model's classifier, or None."""
        if not self.known_classes:
            return None
        return _first_head(data.task for data in self.tasks.values())

    def is_known(self, task: str) -> bool:
        """Return whether the model's existing classifier can score `task` before any training.

        The task must use the continued head, and that head must have all its evaluation classes.
        """
        data = self.tasks[task]
        is_continued = data.task.head_name == self.continued_head
        return is_continued and data.eval.counts.keys() <= set(self.known_classes)

    @property
    def unscorable(self) -> set[tuple[str, str]]:
        """The (kind, task name) of each evaluation whose rows are no longer available."""
        found = set()
        for name, data in self.tasks.items():
            if not data.eval.examples:
                found |= {("scores", name), ("refit", name), ("upcoming", name)}
            if isinstance(data.dev, AbsentSplit):
                found.add(("dev", name))
        return found

    def anchor_text(self, strategy: StrategySettings) -> str | None:
        """Return the general text that a strategy trains on, or None.

        Args:
            strategy: Any strategy's settings. A strategy without a `text` setting gives None.
        """
        return self.anchors.get(repr(getattr(strategy, "text", None)))

    @property
    def notices(self) -> list[str]:
        """What was skipped or decided while reading, to show to the user."""
        loaded: list[TaskData | TextData] = [*self.tasks.values(), *self.texts.values()]
        data_notices = (notice for data in loaded for notice in data.notices)
        return list(dict.fromkeys([*self.other_notices, *data_notices]))


def load_inputs(
    experiment: Experiment,
    data_dir: Path | None,
    load_with: Callable[[TaskLoader, TaskConfig], TaskData] = call,
    known_classes: Sequence[str] = (),
    load_text_with: Callable[[TextLoader, TextConfig], TextData] = call,
    amendments: Sequence[Amendment] = (),
) -> Inputs:
    """Read every task, perplexity text and anchor text of an experiment.

    Args:
        experiment: The resolved experiment.
        data_dir: The folder of built-in data sets, or None for the Hub.
        load_with: Is called with the loader and each task's settings, and returns the task's data.
            A caller can use this hook to supply the data from a run folder instead.
        known_classes: The classes that the first task's head starts with.
        load_text_with: As `load_with`, for each text.
        amendments: The corrections to apply to the tasks, oldest first.
    """
    settings = experiment.file
    continued = _first_head(experiment.tasks) if known_classes else None
    loaded = {}
    heads = {continued: [*known_classes]} if continued else {}  # each head's classes so far
    pending = list(amendments)
    load_step = StepLoader()
    # Evaluation-only tasks come last, since they take their classes from the heads.
    for task in sorted(experiment.tasks, key=lambda task: task.watch):
        has_head = task.spec.has_head
        if has_head and task.watch and task.head_name not in heads:
            raise InputError(
                f'{task.name}: no task trains the head "{task.head_name}". '
                + (suggest(task.head_name, heads) if heads else "Set `format: label_words`.")
            )
        inherited = heads.get(task.head_name, []) if has_head else []
        # A file names the classes as they were called when it was added.
        earlier = [a for a in pending if a.head == task.head_name and task.name not in a.tasks]
        if task.watch and has_head:
            inherited = _all_names(inherited, task, amendments, earlier)
        elif has_head:
            inherited = amended_classes(inherited, earlier)
            pending = [amendment for amendment in pending if amendment not in earlier]
        load = partial(
            load_step if isinstance(task, ClassStep) else load_task,
            data_seed=settings.data_seed,
            data_dir=data_dir,
            dev=settings.dev,
            inherited=inherited,
            new_names=[
                n for each in covering(task.name, amendments) for n in each.renamed.values()
            ],
        )
        try:
            data = load_with(load, task)
        except OtherNotationError as error:
            if task.head_name == continued:  # the remedy may then lie in the model's own config
                refuse_other_notation(task.name, error.labels, known_classes)
            raise
        if task.head_name == continued and not task.watch:
            refuse_other_notation(task.name, [*data.train.counts], known_classes)
        loaded[task.name] = amend_task(data, amendments)
        if has_head and not task.watch:
            heads[task.head_name] = list(dict.fromkeys([*inherited, *data.classes]))
    read_text = partial(load_text_with, partial(load_text, data_dir=data_dir))
    texts = {text.title: read_text(text) for text in experiment.texts}
    anchors = load_anchor_texts(experiment, texts.values(), read_text)
    notices = list(experiment.document.notices)
    for anchor in anchors.values():
        notices += anchor.notices
    tasks = {task.name: loaded[task.name] for task in experiment.tasks}
    return Inputs(
        tasks,
        texts,
        anchors={key: anchor.text for key, anchor in anchors.items()},
        known_classes=[
            latest_name(name, (each for each in amendments if each.head == continued))
            for name in known_classes
        ],
        refits_heads=settings.refit_heads,
        other_notices=tuple(notices),
        amendments=amendments,
    )


def _all_names(
    classes: list[str],
    task: TaskConfig,
    amendments: Sequence[Amendment],
    earlier: Sequence[Amendment],
) -> list[str]:
    """Return the labels that a watched task's file may have: its head's, and those since changed.

    Args:
        classes: The head's classes after its last trained task, as that was read.
        task: The watched task.
        amendments: All of the folder's amendments.
        earlier: Those that followed the last trained task, and came before the watched one.
    """
    changed = (name for a in covering(task.name, amendments) for name in (*a.renamed, *a.emptied))
    return list(dict.fromkeys([*amended_classes(classes, earlier), *changed]))


def _first_head(tasks: Iterable[TaskConfig]) -> str | None:
    """Return the head name of the first trained task that has a head, or None."""
    return next((task.head_name for task in tasks if task.spec.has_head and not task.watch), None)


def resolve_data_dir(given: DataDir) -> Path | None:
    """Return the folder of built-in data sets, or None to download them from the Hub.

    Args:
        given: The `--data-dir` option. If empty, CURLORA_DATA_DIR is used.
    """
    name = given or os.environ.get("CURLORA_DATA_DIR")
    if not name:
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        setting = "--data-dir" if given else "CURLORA_DATA_DIR"
        raise InputError(f"{setting}: there is no folder {folder}.")
    return folder


def refuse_long_inputs(experiment: Experiment, inputs: Inputs, model_limit: int | None) -> None:
    """Raise `InputError` if a perplexity window or a `max_length` exceeds the model's context.

    Args:
        experiment: The resolved experiment.
        inputs: Its loaded data.
        model_limit: The model's context length in tokens, or None if unknown.
    """
    for text in inputs.texts.values():
        window_size(text, model_limit)
    for method in experiment.methods:
        for task, training in method.training.items():
            if model_limit and training.max_length > model_limit:
                raise InputError(
                    f"{task}: `max_length` is {training.max_length:,}, and the model reads at most "
                    f"{model_limit:,} tokens. Lower `training.max_length`."
                )
