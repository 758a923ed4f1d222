"""`curlora.export_model`: write what a run trained for other programs to load."""

from os import PathLike
from pathlib import Path
from typing import Literal

from curlora.config import file_name
from curlora.errors import InputError
from curlora.experiment.api.prepare import open_stored
from curlora.store.whole_folder import require_new_or_empty


def export_model(
    folder: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    format: Literal["peft", "lora", "merged"] = "peft",
    task: str | None = None,
    head: bool = True,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
    model: str | PathLike[str] | None = None,
) -> Path:
    """Export one stage of a run as an adapter or model that PEFT or Transformers can load.

    Args:
        folder: The run folder.
        out: A new or empty folder. By default one under the run folder's `exports`.
        format: `peft` for the adapter as it is, `lora` for a plain LoRA, `merged` for a model.
            A head that Transformers cannot hold is merged for sentence-transformers.
        task: The task whose head is written. By default the one that was trained last.
        head: Write a classifier for `task`. Without it, the language model is written.
        method: The method, as `--method` names it. By default the only one besides the controls.
        seed: The run's seed. By default the first.
        order: The number of the run's task order. By default the first.
        stage: A stage's number, or the task that it trained. By default the last.
        model: Where the base model is, if it has moved.
    Returns:
        The folder that was written.
    """
    if format not in ("peft", "lora", "merged"):
        raise InputError(f'--format: "{format}" is not one of peft, lora and merged.')
    # In float32, since merging into half precision would round a small update away.
    weights, number = open_stored(folder, method, seed, order, stage, model, "cpu", "float32")
    info = weights.task_info(number, task)
    name = f"{weights.run.id}-stage{number}-{file_name(info.name)}-{format}"
    if weights.manifest.amendments:  # so that it is not taken for an export from before them
        name += f"-amended{len(weights.manifest.amendments)}"
    target = weights.folder.path / "exports" / name if out is None else Path(out).expanduser()
    require_new_or_empty(target)

    from curlora.experiment.export.folder import write_export

    write_export(weights, number, info, format, head, target.absolute())
    return target
