"""Find the weight files of a saved model or adapter, and diagnose those that cannot be loaded."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from curlora.data.json_settings import read_settings
from curlora.data.tensor_files import file_problem, stored_tensors
from curlora.errors import InputError

GGUF_ADVICE = (
    "GGUF is not read here. Give the adapter or model that it was made from, or compare the two "
    "with: curlora diff FILE.gguf --base MODEL"
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MLX_WEIGHTS = "adapters.safetensors"
MLX_CHECKPOINT = re.compile(r"(\d+)_adapters\.safetensors")

_SHARD_INDEX = "model.safetensors.index.json"
_NO_WEIGHTS = (
    "has no weights. If they are still being written, wait. Otherwise its training stopped before "
    "they were saved, or they were not copied."
)
_WRAPPER_PREFIXES = {
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FSDP",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "module.": "DistributedDataParallel",
}
"""What each wrapper adds to the names of a model's weights."""


def is_mlx_file(path: Path) -> bool:
    """Return whether `path` has the name of an MLX-LM weights file, final or numbered."""
    return path.name == MLX_WEIGHTS or bool(MLX_CHECKPOINT.fullmatch(path.name))


def folder_of(path: Path) -> Path:
    """Return the folder that holds the configuration files of the checkpoint at `path`.

    An MLX-LM checkpoint is a file, so its parent is returned. Any other checkpoint is a folder.
    """
    return path.parent if is_mlx_file(path) else path


def adapter_file(path: Path) -> Path | None:
    """Return the file with an adapter's weights, PEFT's or MLX-LM's, or None if there is none.

    Args:
        path: A folder, or one of MLX-LM's files.
    """
    if is_mlx_file(path):
        return path if path.is_file() else None
    files = (path / name for name in (*ADAPTER_WEIGHTS, MLX_WEIGHTS))
    return next(filter(Path.is_file, files), None)


def whole_model_files(folder: Path) -> list[Path]:
    """Return the full-model (not adapter) weight files in `folder`, which may be incomplete."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    # An index may list files of any name.
    shards = "*.safetensors" if (folder / _SHARD_INDEX).is_file() else "*model*-of-*.safetensors"
    for pattern in (shards, "pytorch_model.bin", "*model*-of-*.bin"):
        files = [file for file in sorted(folder.glob(pattern)) if file.name not in ADAPTER_WEIGHTS]
        if files:
            return files
    return []


def weight_files(path: Path) -> list[Path]:
    """Return the weight files of the checkpoint at `path`, or [] if there are none.

    If a folder has both an adapter and a merged model, only the adapter's file is returned.
    """
    adapter = adapter_file(path)
    return [adapter] if adapter else whole_model_files(path)


def holds_weights(path: Path) -> bool:
    """Return whether `path` has any weight files, even unfinished or per-rank shards."""
    return bool(weight_files(path) or _distributed_shards_problem(path))


def weights_problem(path: Path) -> str | None:
    """Explain why a saved model or adapter cannot be loaded and what to do, or return None.

    Args:
        path: A folder, or one of MLX-LM's files.

    Returns:
        Sentences to put after the path and a colon, or None if no problem is found.
    """
    adapter = adapter_file(path)
    files = whole_model_files(path)
    if not (adapter or files):
        return _distributed_shards_problem(path) or foreign_format(path) or _NO_WEIGHTS
    has_adapter_config = (folder_of(path) / ADAPTER_CONFIG).is_file()
    if adapter and not has_adapter_config:
        return (
            f"has no {ADAPTER_CONFIG} to go with {adapter.name}. Copy it there from another "
            "checkpoint of the same training."
        )
    if adapter:
        return _content_problem([adapter])
    problem = whole_model_problem(path)
    if problem:
        return problem
    if has_adapter_config:
        return (
            f"has a whole model's weights beside an {ADAPTER_CONFIG} that has none, and "
            f"Transformers would look for that adapter. Move {ADAPTER_CONFIG} out of the folder."
        )
    if not (path / "config.json").is_file():
        return "has weights, and no config.json. Copy that there from the base model."
    return None


def whole_model_problem(folder: Path) -> str | None:
    """Describe a missing shard, missing index or bad file among the model weights in `folder`.

    Returns None if the files are sound, or if the folder has no full-model weights.
    """
    files = whole_model_files(folder)
    if not files:
        return None
    if files[0].suffix == ".safetensors" and files[0].name != "model.safetensors":
        unfinished = "If it is still being written, wait. Otherwise save or copy the model again."
        if not (folder / _SHARD_INDEX).is_file():
            return f"has {files[0].name}, and no {_SHARD_INDEX} that lists it. {unfinished}"
        try:
            listed = read_settings(folder / _SHARD_INDEX).get("weight_map") or {}
        except InputError as error:
            return str(error)
        files = [folder / name for name in sorted(set(listed.values()))]
        if not files:
            return f"its {_SHARD_INDEX} lists no weights. {unfinished}"
        for file in files:
            if not file.is_file():
                return f"lacks {file.name}, which its {_SHARD_INDEX} lists. {unfinished}"
    return _content_problem(files)


def tensors_problem(shapes: Mapping[str, Sequence[int]], files: Sequence[Path]) -> str | None:
    """Describe a saving mistake that shows in the tensors' names or shapes, or return None.

    The mistakes are: no tensors at all, empty tensors that were not gathered from ZeRO-3 or FSDP,
    and names with the prefix of a wrapper such as torch.compile.

    Args:
        shapes: Each tensor's shape, by its name.
        files: The files that hold the tensors.
    """
    gather = (
        "Save it with `trainer.save_model(FOLDER)` in every process. Under ZeRO-3, also set "
        "`stage3_gather_16bit_weights_on_model_save: true`."
    )
    subject = files[0].name if len(files) == 1 else "its checkpoint"
    if not shapes:
        return (
            f"{subject} holds no tensors, as when it is saved from a sharded model, or from a "
            f"state dict that was filtered twice. {gather}"
        )
    # Ungathered tensors are one-dimensional, unlike layers that AdaLoRA has pruned to rank 0.
    empty = [name for name, shape in shapes.items() if tuple(shape) == (0,) and "weight" in name]
    if empty:
        return (
            f"{len(empty)} of the {len(shapes)} tensors in {subject} have size 0, as after a "
            f"save under DeepSpeed ZeRO-3 or FSDP that did not gather them. {gather}"
        )
    for prefix, wrapper in _WRAPPER_PREFIXES.items():
        if _has_wrapper_prefix(list(shapes), prefix):
            return (
                f"the names in {subject} have {wrapper}'s `{prefix[:-1]}`, so PEFT and "
                f"Transformers would leave its weights unloaded. {_how_to_rename(files, prefix)}"
            )
    return None


def foreign_format(folder: Path) -> str | None:
    """Describe weights in `folder` whose format neither Transformers nor PEFT can load.

    GGUF and a trainer's native .pt files are examples. Returns None if there are no such files.
    """
    for pattern in ("adapter_*.pt", "*model*.pt", "consolidated*"):
        file = min(folder.glob(pattern), default=None)
        if file:
            return (
                f"holds only {file.name}, in its trainer's own format. Save it in Transformers' "
                "format, as `save_pretrained` and torchtune's `FullModelHFCheckpointer` do."
            )
    if any(folder.glob("*.gguf")):
        return GGUF_ADVICE
    return None


def _content_problem(files: Sequence[Path]) -> str | None:
    """Describe the first damaged file or wrongly saved tensor in `files`, or return None."""
    for file in files:
        problem = file_problem(file)
        if problem:
            return f"{file.name} {problem}"
    if files[0].suffix != ".safetensors":
        return None  # only torch can read the tensors in a .bin file
    shapes = {name: tensor.shape for name, tensor in stored_tensors(files).items()}
    return tensors_problem(shapes, files)


def _has_wrapper_prefix(names: list[str], prefix: str) -> bool:
    """Return whether the tensor `names` contain `prefix`, which a wrapper such as FSDP adds."""
    if prefix == "module.":  # a model's own layer may have this name, but not its outermost one
        return all(name.removeprefix("base_model.model.").startswith(prefix) for name in names)
    return any(f".{prefix}" in f".{name}" for name in names)


def _how_to_rename(files: Sequence[Path], prefix: str) -> str:
    """Return advice, as a command if possible, on removing `prefix` from the tensors' names."""
    if len(files) > 1 or files[0].suffix != ".safetensors":
        return "Save it again, from `accelerator.unwrap_model(model, keep_torch_compile=False)`."
    count = ", 1" if prefix == "module." else ""
    script = (
        "import sys; from safetensors.torch import load_file, save_file; f = sys.argv[1]; "
        f"save_file({{k.replace('{prefix}', ''{count}): v.clone() for k, v in "
        "load_file(f).items()}, f, {'format': 'pt'})"
    )
    return f'To rename them: python -c "{script}" {shlex.quote(str(files[0]))}'


def _distributed_shards_problem(folder: Path) -> str | None:
    """Describe DeepSpeed or FSDP shards in `folder`, and how to convert them to loadable weights.

    Distributed training saves such shards in order to resume. Returns None if there are none.
    """
    here = shlex.quote(str(folder))
    resume = "resume the training from it, and save with `trainer.save_model(FOLDER)`."
    then = f"Then copy the model's config.json there. For an adapter, {resume}"
    if any(folder.glob("global_step*/*_states.pt")):
        return (
            "holds only DeepSpeed's shards. To join a whole model's, run `python "
            f"{shlex.quote(str(folder / 'zero_to_fp32.py'))} {here} {here} --safe_serialization`. "
            f"{then}"
        )
    shards = [*folder.glob("*.distcp"), *folder.glob("pytorch_model_fsdp*/*.distcp")]
    if shards:
        return (
            "holds only FSDP's shards. To join a whole model's, run `accelerate merge-weights "
            f"{shlex.quote(str(min(shards).parent))} {here}`. {then}"
        )
    if any(folder.glob("pytorch_model_fsdp*.bin")):
        return f"holds only FSDP's own state. To get the weights, {resume}"
    return None
