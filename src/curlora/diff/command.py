"""`curlora.diff`: say what a fine-tune broke, with no test data and no experiment file."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curlora.checkpoints.folders import has_weights, is_saved_classifier, require_language_model
from curlora.checkpoints.saved_models import record_saved_models
from curlora.checkpoints.stages import refuse_run_without_weights
from curlora.checkpoints.trainer_folders import models_in_order
from curlora.config.load_options import Chat, LoadOptions, Quantize
from curlora.config.schema import DeviceMap, Dtype
from curlora.data.deployed_names import api_url, is_gguf, is_url
from curlora.diff.check import Check
from curlora.diff.choosing import DiffOptions
from curlora.diff.folder import (
    claim_files,
    diff_folder,
    write_measurements,
)
from curlora.diff.formats import diff_views
from curlora.diff.harness_logs import log_files, read_logs
from curlora.diff.measurement import Measurement
from curlora.diff.report import DiffReport
from curlora.diff.results import Diff
from curlora.diff.user_checks import load_checks
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.runtime import in_first_process, runtime
from curlora.store.destinations import IN_MEMORY, made_for, require_usable
from curlora.store.diff_records import DiffInfo
from curlora.store.folder import RunFolder
from curlora.store.identity import ModelIdentity
from curlora.store.last_command import recording_outcome
from curlora.store.manifest import Manifest, TaskInfo
from curlora.store.ownership import locked

if TYPE_CHECKING:
    from curlora.diff.deployed.series import DeployedSeries
    from curlora.diff.language_models import ModelSeries

File = str | PathLike[str]


def diff(
    tuned: Any,
    base: Any = None,
    tasks: File | Sequence[File] = (),
    *,
    prompts: File | None = None,
    texts: File | Sequence[File] = (),
    suites: str | Sequence[str] = (),
    checks: Check | str | Sequence[Check | str] = (),
    system: str | None = None,
    metric: str | Callable[[str, list[str]], float] | None = None,
    served_model: str | None = None,
    limit: int | None = None,
    out: File | None = None,
    tokenizer: Any = None,
    data_dir: File | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    quantize: Quantize = "auto",
    device_map: DeviceMap | None = None,
    trust_remote_code: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    chat: Chat = "auto",
    progress: bool = True,
) -> Diff:
    """Compare a fine-tune with its base model, and write a run folder.

    Args:
        tuned: A PEFT adapter, a whole model or a Trainer's output folder; or a list of them. Each
            is a folder, a Hub id, or a model in memory, which is left as it was. Folders of
            lm-evaluation-harness's `--log_samples` are paired with `base`'s. Saved classifiers
            are compared with the classifier in `base`, class by class on `tasks`. A GGUF file, or
            the URL of an OpenAI-compatible server, is expected to equal `base`.
        base: The model that it was tuned from, given likewise. By default the one that an adapter
            names, or that a stage's run was trained on. For a GGUF file or a server, the saved
            adapter or whole model that it should equal.
        tasks: Files with the task that it was tuned for, in any layout that `init` reads.
        prompts: A file of prompts to measure drift on, in place of the built-in ones.
        texts: Files of fixed text to measure drift on too.
        suites: `core`, which is the default, or public benchmarks such as `arc_easy`.
        checks: Checks of your own to run too. Each is a `Check`, or is named as "file.py:name".
        system: The system prompt to ask the built-in requests under. By default the one that the
            rows of `tasks` share. An empty one means none.
        metric: How to score the written answers of `tasks`: a metric's name, "file.py:function",
            or a function of the model's answer and the list of right answers.
        served_model: The model to ask a server for, if it has several.
        limit: The most rows of each check, benchmark and task, and the most prompts.
        out: The run folder. By default one under `runs/` that no other model has.
        tokenizer: For a base model in memory. By default it is loaded by that model's name.
        data_dir: A folder to read the benchmarks from, in place of the Hub.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        dtype: The precision to load the models in. `auto` is float32 on a CPU. On a GPU, it is a
            whole model's own precision if that fits, and otherwise bfloat16 if the GPU has that.
        quantize: How to quantise the base model under an adapter: `4bit` (NF4), `fp4`, `8bit` or
            `none`. `auto` does as in training, if the adapter's folder shows that.
        device_map: Have Accelerate spread the model over several GPUs.
        trust_remote_code: Run the Python code that comes with the model.
        chat_template_kwargs: Arguments for the chat template. `enable_thinking` applies to `tasks`
            alone, and is on by default for a task whose rows have reasoning.
        chat: What is put in the chat template. `auto` is everything, if the base model has one. For
            a pretrained model that has one, `task` is only the task, and `off` is nothing.
        progress: Show progress on stderr.
    Returns:
        The comparison, with `models`, `findings`, `recommended`, and the `folder` that it is in.
    """
    models = _as_list(tuned)
    if not models:
        raise InputError("There is no fine-tune to compare. Give at least one.")
    if is_url(base):
        raise InputError("--base: is a URL. Give the server first, and as --base a saved model.")
    if served_model is not None and not any(map(is_url, models)):
        raise InputError("--served-model has no effect without a server's URL. Remove it.")
    names = [_name_of(model, served_model) for model in models]
    folder = runtime().once(partial(diff_folder, out, names))
    with recording_outcome(folder, "diff"):
        if limit is not None and limit < 1:
            raise InputError("--limit: must be 1 or more.")
        runtime().once(partial(require_usable, folder, "diff", names))
        loading = LoadOptions.of(
            device=device,
            dtype=dtype,
            quantize=quantize,
            device_map=device_map,
            trust_remote_code=trust_remote_code,
            chat_template_kwargs=dict(chat_template_kwargs or {}),
            chat=chat,
        )
        options = DiffOptions(
            tasks=as_paths(tasks),
            prompts=Path(prompts).expanduser() if prompts else None,
            texts=as_paths(texts),
            suites=_as_list(suites),
            checks=load_checks(_as_list(checks)),
            system=system,
            metric=metric,
            limit=limit,
            data_dir=data_dir,
            thinking=loading.thinking,
        )
        display = terminal_progress() if progress else Progress()
        command = _Command(folder, names, options, loading, display, is_out_named=out is not None)
        if any(is_url(model) or is_gguf(model) for model in models):
            result = command.compare_deployed(models, base, served_model)
        else:
            result = command.run(models, base, tokenizer)
    result.folder = folder.path
    return result


def as_paths(given: File | Sequence[File]) -> list[Path]:
    """Return one file, or several, as a list of paths."""
    return [Path(each).expanduser() for each in _as_list(given)]


@dataclass(frozen=True)
class _Command:
    """One call of `diff`. It detects the kind of input, measures it, and saves the results.

    Args:
        folder: Where the results go.
        names: The fine-tunes, as the user named them.
        options: What to measure.
        loading: How to load the models.
        progress: Shows progress and notices.
        is_out_named: Whether the user chose the folder.
    """

    folder: RunFolder
    names: list[str]
    options: DiffOptions
    loading: LoadOptions
    progress: Progress
    is_out_named: bool

    def run(self, tuned: Sequence[Any], base: Any, tokenizer: Any) -> Diff:
        """Compare logs, classifiers or language models, whichever `tuned` holds."""
        saved = [fspath(model) for model in tuned if _is_name(model)]
        if saved and all(map(_holds_only_logs, saved)):
            return self._compare_logs(saved, base)
        for name in saved:
            refuse_run_without_weights(name)
        models: list[Any] = []
        for model in tuned:
            if _is_name(model):
                models += models_in_order(fspath(model), self.progress.say)
            else:
                models.append(model)
        if all(map(_is_name, models)):
            ends = [fspath(model) for model in (models[-1], base) if _is_name(model)]
            if any(map(is_saved_classifier, ends)):
                return self._compare_classifiers(models, base)
        for model in filter(_is_name, [*models, base]):
            require_language_model(fspath(model))
        title = Path(saved[-1]).expanduser().resolve().name if saved else "tuned"
        # Imported late, since torch takes seconds and logs are compared without it.
        from curlora.diff.language_models import ModelSeries

        settings = (self.options, self.loading, self.progress)
        return self._measure(
            title, models, partial(ModelSeries, models, base, tokenizer, *settings)
        )

    def compare_deployed(self, models: Sequence[Any], base: Any, served_model: str | None) -> Diff:
        """Compare GGUF files and servers with the reference in `base`."""
        if not all(is_url(model) or is_gguf(model) for model in models):
            raise InputError(
                "A GGUF file or a server is compared with the model that it should equal, and a "
                "fine-tune with its base. Give them to two commands."
            )

        from curlora.diff.deployed.series import DeployedSeries

        names = list(map(fspath, models))
        title = self.names[-1] if is_url(names[-1]) else Path(names[-1]).name
        settings = (served_model, self.options, self.loading, self.progress)
        return self._measure(title, names, partial(DeployedSeries, names, base, *settings))

    def _measure(
        self,
        title: str,
        models: Sequence[Any],
        make_series: Callable[[], "ModelSeries | DeployedSeries"],
    ) -> Diff:
        """Measure language models and what they are compared with. Save and return the results."""
        from curlora.diff.cache import Cache
        from curlora.diff.language_models import running_models

        with running_models(), ExitStack() as lock:
            series = make_series()
            saved = record_saved_models(self.folder, models, series.base.folder, self.names)
            series.load()
            manifest = self._manifest(title, series.suite.diff_info(), series.suite.task_infos())
            manifest.saved = saved
            manifest.model = series.base.model_info(self.folder.path)
            manifest.environment = series.base.environment()
            self._claim_folder(lock, manifest, len(models))
            cache = Cache(self.folder)
            base_results, tuned_results = series.measure_all(cache)
            base_results.info.load_arguments = self.loading.as_arguments()
            manifest.tasks = list(base_results.tasks)  # without those that the base cannot do
            result = self._save(manifest, base_results, tuned_results)
            cache.delete_unused_files()
        return result

    @in_first_process
    def _compare_logs(self, names: list[str], base: Any) -> Diff:
        """Pair lm-evaluation-harness logs with the base's, save the results, and return them."""
        if not _is_name(base):
            raise InputError(
                f"{names[0]}: holds a harness's logs. Give the base model's with --base."
            )
        options = self.options
        asked = (options.tasks, options.prompts, options.texts, options.suites, options.checks)
        if any(asked) or options.limit or options.system or options.metric:
            raise InputError(
                "Logs are compared as they are. Leave out --task, --prompts, --text, --suite, "
                "--check, --system, --metric and --limit."
            )
        self.loading.require_only_device("logs")
        notices: list[str] = []
        before, after = read_logs(Path(base).expanduser(), as_paths(names), notices)
        for notice in notices:
            self.progress.say(notice)
        title = f"diff-{Path(names[-1]).expanduser().resolve().name}"
        with locked(self.folder):
            return self._save(self._manifest(title, before.info, before.tasks), before, after)

    @in_first_process
    def _compare_classifiers(self, names: list[str], base: Any) -> Diff:
        """Score classifiers and their base on `--task`, save the results, and return them."""
        options = self.options
        if not (_is_name(base) and options.tasks):
            raise InputError(
                f"{base if _is_name(base) else names[-1]}: is a classifier. To compare two, give "
                "the earlier one as --base, and labelled rows as --task."
            )
        asked = (options.prompts, options.texts, options.suites, options.checks)
        if any(asked) or options.system or options.metric:
            raise InputError(
                "Classifiers write no text. Leave out --prompts, --text, --suite, --check, "
                "--system and --metric."
            )
        self.loading.require_only_device("classifiers")

        from curlora.diff.classifiers import measure_classifiers

        saved = record_saved_models(self.folder, names, base, self.names)
        before, after = measure_classifiers(
            [fspath(base), *names], options.tasks, options.limit, self.loading.device, self.progress
        )
        manifest = self._manifest(f"diff-{list(after)[-1]}", before.info, before.tasks)
        manifest.saved = saved
        with locked(self.folder):
            return self._save(manifest, before, after)

    def _manifest(self, title: str, info: DiffInfo, tasks: Sequence[TaskInfo]) -> Manifest:
        owners = made_for(self.folder, self.names)
        return Manifest(name=title, tasks=list(tasks), diff=info, made_for=owners)

    @in_first_process
    def _claim_folder(self, lock: ExitStack, manifest: Manifest, models: int) -> None:
        """Lock the folder until `lock` closes, and check that the results can be written there."""
        lock.enter_context(locked(self.folder))
        earlier = self.folder.manifest()
        if earlier and self.is_out_named:
            old, new = (each.model and ModelIdentity.of(each.model) for each in (earlier, manifest))
            if old != new:
                raise InputError(
                    f"--out {self.folder.path}: holds a diff against another base model, or the "
                    "same in another precision. Give another folder."
                )
        claim_files(self.folder, manifest, models)

    @in_first_process
    def _save(
        self, manifest: Manifest, base: Measurement, tuned: Mapping[str, Measurement]
    ) -> Diff:
        """Store the measurements, write the report files, and return the comparison."""
        write_measurements(self.folder, manifest, base, tuned)
        report = DiffReport(self.folder)
        diff_views(report).save(self.folder)
        return report.diff


def _holds_only_logs(name: str) -> bool:
    """Return whether the folder `name` has lm-evaluation-harness logs, and no model weights."""
    folder = Path(name).expanduser()
    return bool(log_files(folder)) and not has_weights(folder)


def _name_of(model: Any, served_model: str | None) -> str:
    """Return the name that a run folder knows a model by. In memory, its weights' hash."""
    if is_url(model):
        return f"{api_url(model)} {served_model or ''}".rstrip()
    if _is_name(model):
        return str(fspath(model))

    from curlora.targets.in_memory import LoadedModel

    return IN_MEMORY + LoadedModel(model, None).weights_digest()


def _is_name(model: Any) -> bool:
    """Return whether a model was given as a path or a Hub id, and not as an object in memory."""
    return isinstance(model, str | PathLike)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
