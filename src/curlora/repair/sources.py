"""Open what `repair` was given: a fine-tune that was made elsewhere, or a stage of a run."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from curlora.checkpoints.as_trained import as_trained
from curlora.checkpoints.base_names import named_base
from curlora.checkpoints.finding import Checkpoint, find_checkpoints
from curlora.checkpoints.folders import (
    base_files,
    is_adapter,
    local_folder,
    local_path,
    recorded_base,
    require_decoder,
)
from curlora.checkpoints.room import require_room
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.snapshots import Snapshot
from curlora.checkpoints.stages import asking_for_base
from curlora.config import TrainingConfig, load_experiment
from curlora.config.load_options import LoadOptions
from curlora.data.examples import AbsentSplit, Split, spread
from curlora.data.inputs import DataDir, load_inputs, resolve_data_dir
from curlora.data.json_settings import read_settings
from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import ADAPTER_CONFIG
from curlora.diff.forecast import say_how_long
from curlora.diff.results import DiffFinding
from curlora.errors import InputError
from curlora.experiment.export.folder import portable_base
from curlora.experiment.runner.stored import Stored
from curlora.findings.rows import describe_cut_rows
from curlora.findings.wording import make_finding
from curlora.model.attention import PACKED_FAMILIES
from curlora.model.hardware import has_fast_bfloat16
from curlora.model.learner import Learner
from curlora.model.memory import training_bytes
from curlora.progress import Progress
from curlora.repair.forecast import repair_work
from curlora.repair.holding_out import held_out_tasks
from curlora.repair.kept_tasks import KeptTask
from curlora.repair.scaled import is_whole, require_scalable
from curlora.repair.writing import (
    require_same_names,
    write_like_adapter,
    write_like_model,
    write_like_stage,
)
from curlora.store.folder import RunFolder
from curlora.store.run_records import RunInfo
from curlora.store.stored_tasks import StoredTaskLoader
from curlora.targets.saved_base import SavedBase

_STAGE_ROWS = 500
_SMALLEST_MIXED_WIDTH = 256  # in a narrower model, casting costs more than it saves


@dataclass(frozen=True)
class FineTune:
    """A fine-tune to repair.

    Args:
        name: Its folder or Hub id.
        tuned: Its weights.
        resources: Its base model.
        loading: The options that the base model was loaded by.
        is_chat: Whether the base has a chat template of its own.
        tasks: The tasks that it must keep.
        write: Given a learner, the scale of its update and a folder, writes a model of its kind.
        findings: Caveats to report with the result.
        base_name: What the result calls the base model. Never a path that the user did not give.
        trains_in_mixed_precision: Whether to train in `bfloat16-mixed`, which is faster.
    """

    name: str
    tuned: Checkpoint
    resources: SharedBase
    loading: LoadOptions
    is_chat: bool
    tasks: list[KeptTask]
    write: Callable[[Learner, float, Path], None]
    findings: Sequence[DiffFinding] = ()
    base_name: str = ""
    trains_in_mixed_precision: bool = False


def from_elsewhere(
    name: str,
    base: str | None,
    task_files: Sequence[Path],
    loading: LoadOptions,
    progress: Progress,
) -> FineTune:
    """Return the `FineTune` for an adapter or a full model that was trained by another tool.

    Args:
        name: The fine-tune's folder or Hub id.
        base: The base model. By default the one that the adapter names.
        task_files: The files of `--task`. The fine-tune itself is the teacher of each task.
        loading: How to load the models.
        progress: Shows notices about the tasks.
    """
    found = base_files(base) if base else recorded_base(name)
    may_advise = ["dtype", "quantize"] if is_adapter(name) else ["dtype"]
    if _needs_float32(name):
        _refuse_rounding(name, loading)
        loading = loading.model_copy(update={"dtype": "float32"})
        may_advise = []
    saved_base = SavedBase(as_trained(found, [name], loading, progress.say), loading, name)
    resources = saved_base.shared
    files = resources.files
    is_chat = saved_base.is_chat
    task_data = held_out_tasks(task_files, saved_base.text_tokenizer, loading.thinking)
    for data in task_data:
        for notice in data.notices:
            progress.say(notice)
        cut = data.task.spec.has_answers and describe_cut_rows(
            replace(data, train=Split([])), data.task.training, saved_base.text_tokenizer
        )
        if cut:
            progress.say(f"{data.name}: {cut}")
    require_room(resources, may_advise, training_bytes(files, resources.dtype))
    say_how_long(resources, repair_work(saved_base, task_data), progress)
    saved_base.load(progress)
    [tuned] = find_checkpoints(resources, [name])
    require_scalable(tuned, files)
    weights = tuned.weights
    base_config = resources.model.network.config
    if (
        isinstance(weights, ModelFiles)
        and weights.config.get("model_type") != base_config.model_type
    ):
        raise InputError(
            f"{name}: is a {weights.config.get('model_type')}, and would be written as a "
            f"{base_config.model_type}, without any parts for images. Repair its adapter instead."
        )

    if isinstance(weights, Snapshot) and weights.notes["peft_config"]:
        with resources.restored(weights) as learner:
            require_same_names(learner, local_path(name))

    def write(learner: Learner, scale: float, folder: Path) -> None:
        if isinstance(weights, ModelFiles):
            write_like_model(learner, weights, folder)
        else:
            write_like_adapter(learner, local_path(name), files, scale, folder)

    tasks = [KeptTask(data, data.task.training, tuned) for data in task_data]
    findings = []
    if saved_base.borrowed_template:
        evidence = "The base model has no chat template, so it cannot teach general chats."
        findings.append(DiffFinding.of(make_finding("chats-not-repaired", evidence)))
    base_name = base or named_base(read_settings(local_folder(name) / ADAPTER_CONFIG))
    is_mixed = loading.dtype == "auto" and _suits_mixed_precision(resources, tuned)
    return FineTune(
        name, tuned, resources, loading, is_chat, tasks, write, findings, base_name, is_mixed
    )


def _needs_float32(name: str) -> bool:
    """Return whether a fine-tune is a whole model whose weights bfloat16 would round."""
    with suppress(InputError):  # `find_checkpoints` says what is wrong with it
        return not is_adapter(name) and base_files(name).saved_dtype != "bfloat16"
    return False


def _refuse_rounding(name: str, loading: LoadOptions) -> None:
    """Raise `InputError` if the user asked for a half precision for the whole model `name`."""
    if loading.dtype not in ("auto", "float32"):
        raise InputError(f"--dtype {loading.dtype}: would round the weights of {name}. Remove it.")


def _suits_mixed_precision(resources: SharedBase, tuned: Checkpoint) -> bool:
    """Return whether `bfloat16-mixed` would be faster here, and round no weight that is written."""
    weights = tuned.weights
    return (
        isinstance(weights, Snapshot)
        and all(re.search(r"\.lora_[AB]\.", name) for name in weights.tensors)
        and resources.device.type == "cpu"
        and has_fast_bfloat16()
        and resources.model.width >= _SMALLEST_MIXED_WIDTH
        and resources.files.config.get("model_type") in PACKED_FAMILIES
        and not (resources.files.settings.quantize or resources.files.saved_quantisation)
    )


def from_stage(
    path: Path, base: str | None, data_dir: DataDir, loading: LoadOptions, progress: Progress
) -> FineTune:
    """Return the `FineTune` for a stage of one of our runs, with every task trained up to it.

    Each task's teacher is the stage that trained that task or, if those weights were not kept, the
    stage at `path`.

    Args:
        path: The stage's folder, inside its run folder.
        base: The base model, in place of the one that the run records.
        data_dir: A folder to read built-in data sets from.
        loading: How to load the base model. By default it has the run's settings.
        progress: Shows notices.
    """
    if loading.chat == "off":
        raise InputError("--chat off: a run's own settings say which tasks are chats. Give `task`.")
    folder, run, number = _find_stage(path)
    if run.own_scoring:
        raise InputError(
            f"{path}: its strategy chooses each task's weights in code of its own, so it cannot be "
            "repaired."
        )
    stored = Stored(folder, run, base, loading.device)
    data_dir = resolve_data_dir(data_dir)
    experiment = load_experiment(folder.path / "experiment.yaml", overrides={"perplexity": []})
    loader = StoredTaskLoader(folder, stored.manifest, experiment, data_dir)
    amendments = stored.manifest.amendments
    loaded_tasks = load_inputs(experiment, data_dir, loader, (), loader.text, amendments).tasks
    with asking_for_base():
        found = require_decoder(stored.model_files)
    resources = SharedBase(as_trained(found, [], loading, progress.say), loading.device)
    require_room(resources, [], training_bytes(resources.files, resources.dtype))
    [tuned] = find_checkpoints(resources, [str(path)])
    require_scalable(tuned, resources.files)
    if is_whole(tuned):
        _refuse_rounding(str(path), loading)
    if "start_from" in run.settings and _replaces_embeddings(resources, tuned):
        raise InputError(
            f"{path}: its adapter also replaces the embeddings. Write it with `curlora export "
            "--format merged`, and repair that."
        )
    recorded_splits = {task.name: task.train for task in stored.manifest.tasks}
    tasks = []
    for stage in folder.stages(run)[1 : number + 1]:
        teacher = tuned
        if stage.weights_file.exists():
            [teacher] = find_checkpoints(resources, [str(stage.path)])
        else:
            progress.say(f"{stage.weights_file} was not kept, so {path.name} teaches in its place.")
        for name in stage.plan.tasks:
            data = loaded_tasks.get(name)
            recorded = recorded_splits.get(name)
            has_train_rows = data and not isinstance(data.train, AbsentSplit)
            is_same = data and recorded and data.as_read.train.digest == recorded.digest
            if not (data and has_train_rows and is_same):
                raise InputError(
                    f"{name}: the rows that it was trained on are gone or changed, and a repair "
                    f"needs them. Put them back where {folder.path / 'experiment.yaml'} says."
                )
            train = Split(Random(0).sample(data.train.examples, len(data.train)))
            # These rows decide the outcome, so dev rows are preferred to evaluation rows.
            held_out = Split(list(spread((data.dev or data.eval).examples, _STAGE_ROWS)))
            training = TrainingConfig.model_validate(run.settings["training"].get(name, {}))
            tasks.append(
                KeptTask(replace(data, train=train, eval=held_out, dev=None), training, teacher)
            )
    work = repair_work(SavedBase(resources.files, loading), [task.data for task in tasks])
    say_how_long(resources, work, progress)
    is_chat = bool(resources.tokenizer.pretrained.chat_template) and loading.chat == "auto"
    return FineTune(
        str(path),
        tuned,
        resources,
        loading,
        is_chat,
        tasks,
        lambda learner, _, out: write_like_stage(learner, stored, out),
        base_name=portable_base(stored).name,
    )


def _replaces_embeddings(resources: SharedBase, stage: Checkpoint) -> bool:
    """Return whether a stage's adapter brings embeddings in place of the base model's."""
    assert isinstance(stage.weights, Snapshot)
    with resources.restored(stage.weights) as learner:
        return getattr(learner.adapter, "replaces_embeddings", False)


def _find_stage(path: Path) -> tuple[RunFolder, RunInfo, int]:
    """Return the run folder, the run and the stage number of the stage at `path`."""
    folder = RunFolder.around(path)
    if folder:
        for run in folder.run_infos(folder.require_manifest()):
            for number, stage in enumerate(folder.stages(run)):
                if stage.path == path.resolve():
                    return folder, run, number
    raise InputError(f"{path}: is not in its run folder, which has its tasks. Give it there.")
