"""Load tasks to match a run folder, even if a file is gone or is now parsed differently."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.template_fit import TemplateFit
from curlora.config import Experiment, TaskConfig, TextConfig
from curlora.config.saving import task_settings, training_rows_key
from curlora.data.amendments import Amendment, amended_rows, covering
from curlora.data.examples import AbsentSplit, Split, TaskData
from curlora.data.inputs import Inputs, TaskLoader, TextLoader
from curlora.data.old_reading import old_reading
from curlora.data.sources import MissingFileError
from curlora.data.tasks import load_eval
from curlora.data.texts import TextData
from curlora.errors import InputError
from curlora.names import format_names
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, TaskInfo
from curlora.store.migrations import is_as_trained, read_as_first_release
from curlora.store.task_records import read_split


@dataclass(frozen=True)
class StoredTaskLoader:
    """A hook for `load_inputs` that loads tasks and texts to match the work in a run folder.

    A deleted training file, or a reader that changed since an earlier release, then does not cause
    the stored work to be trained again.

    Args:
        folder: The run folder.
        manifest: The folder's manifest, or None for a new folder.
        experiment: The experiment that is about to run.
        data_dir: A local folder with the built-in data sets, if any.
    """

    folder: RunFolder
    manifest: Manifest | None
    experiment: Experiment
    data_dir: Path | None

    def __call__(self, load: TaskLoader, task: TaskConfig) -> TaskData:
        """Load `task` with `load`, and return its rows.

        If the file is missing, the folder's record of the task is used. If the rows differ from the
        recorded ones, or cannot be read, the readers of earlier releases are tried.
        """
        recorded = {info.name: info for info in self.manifest.tasks} if self.manifest else {}
        info = recorded.get(task.name)
        if not info:
            data = load(task)
            if recorded and task.head:
                _refuse_respelt_classes(load, data)
            return data
        # All the stages of a run must see a long chat shortened in the same way.
        return replace(self._load_as_recorded(load, task, info), drops_turns=info.drops_turns)

    def _load_as_recorded(self, load: TaskLoader, task: TaskConfig, info: TaskInfo) -> TaskData:
        """Load a task that the folder has a record of, in the way that gives the recorded rows."""
        try:
            data = load(task)
        except MissingFileError:
            found = self._load_without_file(task, info)
            if not found:
                raise
            return found
        except InputError:
            found = self._load_with_old_reading(load, task, info)
            if not found:
                raise
            return found
        if is_as_trained(data, info) and data.eval.digest == info.eval.digest:
            return data
        old = self._load_with_old_reading(load, task, info, today=data)
        return old or self._load_as_amended(data, info) or data

    def _load_as_amended(self, today: TaskData, info: TaskInfo) -> TaskData | None:
        """Return the folder's record of a task whose file now has just the corrections of `amend`.

        That is so once a removed row has been deleted from the file too. Otherwise returns None.
        """
        amendments = covering(info.name, self.manifest.amendments if self.manifest else ())
        if not amendments or is_as_trained(today, info):
            return None
        stored = self._load_without_file(today.task, info)
        if not stored:
            return None
        with_eval = not today.task.eval  # since those rows are then held out of the same file
        expected = amended_rows(stored, amendments, with_eval)
        if amended_rows(today, amendments, with_eval) != expected:
            return None
        notice = (
            f"{info.name}: its file has been corrected as the classifier was, and is not needed."
        )
        return replace(stored, notices=(notice,))

    def text(self, load: TextLoader, settings: TextConfig) -> TextData:
        """Load a perplexity or anchor text, with the old reader if only that matches the folder.

        Args:
            load: Reads the text.
            settings: The text's source.
        """
        if not self.manifest:
            return load(settings)
        try:
            text = load(settings)
        except InputError:
            found = self._load_text_with_old_reading(load, settings)
            if not found:
                raise
            return found
        if text.digest in self._text_digests:
            return text
        return self._load_text_with_old_reading(load, settings) or text

    def check_new_rows(self, inputs: Inputs, tokenizer: ModelTokenizer | None) -> None:
        """Check new rows and texts against the model's chat template.

        Splits and texts that the folder has already recorded are skipped.

        Args:
            inputs: The experiment's tasks and texts.
            tokenizer: The model's tokenizer, or None if it is not available.
        """
        fit = TemplateFit(tokenizer)
        recorded = self.manifest.tasks if self.manifest else []
        accepted: set[str] = set()
        for info in recorded:
            accepted.update(split.digest for split in (info.train, info.eval, info.dev) if split)
        for data in inputs.tasks.values():
            for split in (data.train, data.eval, data.dev):
                if split and split.digest not in accepted:
                    fit.check_rows(data.task, split.examples)
        for text in inputs.texts.values():
            if text.digest not in self._text_digests:
                fit.check_text(text)

    @cached_property
    def _text_digests(self) -> set[str]:
        """The digests of the texts that the folder's runs were measured on or anchored to."""
        if not self.manifest:
            return set()
        digests = {text.digest for text in self.manifest.texts}
        for run in filter(None, map(self.folder.run_info, self.manifest.runs)):
            digests |= {str(stage.identity.get("anchor.text")) for stage in run.stages}
        return digests

    def _load_text_with_old_reading(
        self, load: TextLoader, settings: TextConfig
    ) -> TextData | None:
        """Return the text as an earlier release read it, if the folder used that; else None."""
        with suppress(InputError), old_reading():
            text = load(settings)
            if text.digest in self._text_digests:
                return replace(text, notices=(*text.notices, _old_reading_notice(text.name)))
        return None

    def _load_with_old_reading(
        self, load: TaskLoader, task: TaskConfig, info: TaskInfo, today: TaskData | None = None
    ) -> TaskData | None:
        """Return the task as an earlier release read it, if that matches the folder; else None.

        Args:
            load: Reads the task.
            task: The task's settings.
            info: The manifest's record of the task.
            today: The task as the current reader gives it, or None if that failed.
        """
        old = None
        with suppress(InputError), old_reading():
            old = load(task)
        if old and is_as_trained(old, info):
            old = replace(old, notices=(*old.notices, _old_reading_notice(task.name)))
            if old.eval.digest == info.eval.digest:
                return old
        if today and is_as_trained(today, info):
            return None  # the user has changed the evaluation rows
        if old and info.train and is_as_trained(old, info):
            if task.eval and not task.split_by_class:  # new rows are read as they are today
                seed = self.experiment.file.data_seed
                return replace(old, eval=load_eval(task, old.classes, seed, self.data_dir))
            return old
        return read_as_first_release(load, task, info)

    def _load_without_file(self, task: TaskConfig, info: TaskInfo) -> TaskData | None:
        """Rebuild a task whose file is missing from the folder's records, without training rows.

        Returns None unless the folder trained on the task with the same data settings. Evaluation
        rows come from their file if it is still there, and otherwise from the folder.
        """
        seed = self.experiment.file.data_seed
        dev = self.experiment.file.dev
        if not (info.train and info.train_key == training_rows_key(task, seed, dev)):
            return None
        evaluation = None
        if task.eval and not task.split_by_class:
            try:
                evaluation = self._load_eval(task, info)
            except MissingFileError:
                if not _is_deleted_with_its_training_file(task, info):
                    raise
        if evaluation is None:
            evaluation = read_split(self.folder, task.name, "eval", info.eval)
        if isinstance(evaluation, AbsentSplit):
            task = _require_unchanged_scoring(task, info)
        held_out = read_split(self.folder, task.name, "dev", info.dev) if info.dev else None
        training = read_split(self.folder, task.name, "train", info.train)
        return TaskData(task, info.classes, training, evaluation, dev=held_out)

    def _load_eval(self, task: TaskConfig, info: TaskInfo) -> Split:
        """Read the evaluation file, with the old reader if that gives the rows that were scored."""
        seed = self.experiment.file.data_seed
        classes = [*info.classes, *(info.amended.classes if info.amended else ())]
        with suppress(InputError), old_reading():
            rows = load_eval(task, classes, seed, self.data_dir)
            if rows.digest == info.eval.digest:
                return rows
        return load_eval(task, classes, seed, self.data_dir)


def amendments_for(experiment: Experiment, manifest: Manifest | None) -> list[Amendment]:
    """Return those of a run folder's amendments that cover any of an experiment's tasks."""
    names = {task.name for task in experiment.tasks}
    return [each for each in manifest.amendments if names & {*each.tasks}] if manifest else []


def _refuse_respelt_classes(load: TaskLoader, data: TaskData) -> None:
    """Raise `InputError` if a new task shares a head that learned wrongly decoded class names.

    Earlier releases misread some files as Windows-1252. The sign is that the task has fewer classes
    under the old reader than under the current one, where the two spellings do not match.
    """
    if all(name.isascii() for name in data.classes):
        return
    old = data
    with suppress(InputError), old_reading():
        old = load(data.task)
    if len(old.classes) < len(data.classes):
        garbled = format_names(sorted(set(old.train.counts) - set(data.train.counts)))
        raise InputError(
            f"{data.name}: its head was trained on files that were misread as Windows-1252, and "
            f"has classes such as {garbled}. To train it rightly, use another --out. To go on as "
            "before, give this task's sources `encoding: cp1252`."
        )


def _old_reading_notice(name: str) -> str:
    """Return the notice that the task or text `name` is read as an earlier release read it."""
    return (
        f"{name}: is read as it was when this folder was made, by a version that may have "
        "misread it. To have it read as it is today, use another --out."
    )


def _is_deleted_with_its_training_file(task: TaskConfig, info: TaskInfo) -> bool:
    """Return whether the training file is gone too, and the `eval` settings are unchanged.

    A missing evaluation file is then the one that was scored, and not a mistyped new one.
    """
    is_training_gone = bool(task.train and task.train.path and not task.train.path.exists())
    return is_training_gone and task_settings(task).get("eval") == info.settings.get("eval")


def _require_unchanged_scoring(task: TaskConfig, info: TaskInfo) -> TaskConfig:
    """Return a task whose rows are gone, or raise `InputError` if its settings have changed.

    Such a task cannot be scored again. Unless the user set `max_new_tokens`, the returned task gets
    the stored value.
    """
    stored_limit = info.settings.get("max_new_tokens")
    if stored_limit and "max_new_tokens" not in task.given():
        # The limit was fitted to the rows that are gone.
        task = task.model_copy(update={"max_new_tokens": stored_limit})
    now = task_settings(task)
    changed = [key for key in now | info.settings if now.get(key) != info.settings.get(key)]
    if changed:
        raise InputError(
            f"{task.name}: its `{changed[0]}` has changed, and it cannot be scored again, since "
            "its file is gone and the folder keeps no text. Put the file back, or undo the change."
        )
    return task
