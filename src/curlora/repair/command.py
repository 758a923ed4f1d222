"""`curlora.repair`: undo the forgetting in a fine-tune, and check the result."""

import os
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from curlora.checkpoints.folders import is_stage, require_language_model
from curlora.checkpoints.stages import refuse_run_without_weights
from curlora.checkpoints.trainer_folders import last_model
from curlora.config.load_options import Chat, LoadOptions, Quantize
from curlora.config.schema import DeviceMap, Dtype
from curlora.diff.command import File, as_paths
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.repair.results import Repair
from curlora.store.whole_folder import require_new_or_empty


def repair(
    tuned: File,
    tasks: File | Sequence[File] = (),
    out: File = "repaired",
    *,
    base: File | None = None,
    prompts: File | None = None,
    system: str | None = None,
    scale: float | None = None,
    data_dir: File | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    quantize: Quantize = "auto",
    device_map: DeviceMap | None = None,
    trust_remote_code: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    chat: Chat = "auto",
    progress: bool = True,
) -> Repair:
    """Make a fine-tune answer like its base model again, except on its task.

    Args:
        tuned: A LoRA, a CURLoRA or a whole model, as a folder or Hub id; or a stage of a run.
        tasks: Files with the task that it was tuned for. Their answers are only used to check.
        out: A new or empty folder. It gets a model of the same kind, if the repair succeeds.
            Otherwise the model goes to a folder beside it, which `out` of the result names.
        base: The model that it was tuned from. By default an adapter's own.
        prompts: A file of general prompts to train on, in place of the built-in ones.
        system: The system prompt that general requests are trained and checked under. By default
            the one that the rows of `tasks` share. An empty one means none.
        scale: Only multiply the update by this, from 0 to 1, and train nothing.
        data_dir: For a run's stage, a folder to read built-in data sets from.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        dtype: As for `diff`.
        quantize: As for `diff`. A QLoRA is repaired and checked on the quantised base.
        device_map: As for `diff`.
        trust_remote_code: As for `diff`.
        chat_template_kwargs: As for `diff`.
        chat: As for `diff`.
        progress: Show progress on stderr.
    Returns:
        What was done, with `mended`, `problems`, and the measurements `before` and `after`.
    """
    display = terminal_progress() if progress else Progress()
    files = as_paths(tasks)
    loading = LoadOptions.of(
        device=device,
        dtype=dtype,
        quantize=quantize,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        chat_template_kwargs=dict(chat_template_kwargs or {}),
        chat=chat,
    )
    if not isinstance(tuned, str | PathLike):
        raise InputError(
            f"A {type(tuned).__name__} cannot be repaired. Save it, and give the folder."
        )
    if scale is not None and not 0 <= scale <= 1:
        raise InputError(f"--scale {scale}: must be from 0 to 1.")
    if scale is not None and prompts:
        raise InputError("--prompts has no effect with --scale, which trains nothing. Remove one.")
    refuse_run_without_weights(fspath(tuned))
    name = last_model(fspath(tuned), display.say)
    target = Path(out).expanduser()
    require_language_model(name)
    for given in filter(None, (tuned, base)):
        if target.resolve().is_relative_to(Path(given).expanduser().resolve()):
            raise InputError(
                f"--out {out}: is inside {given}, which is never written to. Give another folder."
            )
    require_new_or_empty(target)
    if target.resolve() == Path.cwd() or os.path.ismount(target):
        raise InputError(f"--out {out}: cannot be replaced whole. Give a new folder inside it.")
    path = Path(name).expanduser()
    if data_dir and not is_stage(path):
        raise InputError("--data-dir has no effect, except on a run's stage. Remove it.")
    if files and is_stage(path):
        raise InputError(
            "--task has no effect on a run's stage, which is repaired on that run's own tasks. "
            "Remove it, or export the stage and repair that."
        )
    if not (files or is_stage(path) or scale is not None):
        raise InputError(
            "--task is needed: give the file that it was tuned on, so that what it learned is kept."
        )

    from curlora.model.loading import quiet_libraries
    from curlora.repair.attempts import run_attempts
    from curlora.repair.sources import from_elsewhere, from_stage

    with quiet_libraries():
        base_name = None if base is None else fspath(base)
        if is_stage(path):
            source = from_stage(path, base_name, data_dir, loading, display)
        else:
            source = from_elsewhere(name, base_name, files, loading, display)
        prompts_file = Path(prompts).expanduser() if prompts else None
        return run_attempts(source, prompts_file, system, scale, target, display)
