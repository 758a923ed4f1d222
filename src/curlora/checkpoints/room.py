"""Check that there is room to download and to load a model, before either starts."""

from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants

from curlora.checkpoints.base_names import cached_folder
from curlora.checkpoints.shared_base import SharedBase
from curlora.model.memory import require_memory, saved_bytes
from curlora.store.disk_space import require_disk_space


def require_room(base: SharedBase, may_advise: Collection[str], training_bytes: float = 0) -> None:
    """Raise `InputError` unless the base model fits on the disk and in memory.

    Args:
        base: The base model. A whole fine-tune takes its place, so needs no more memory.
        may_advise: Those of "dtype" and "quantize" that the command would accept.
        training_bytes: The memory that training takes beside the model.
    """
    files = base.files
    require_memory(files, base.device, base.dtype, may_advise, training_bytes)
    if not (files.folder or cached_folder(files.settings.name, files.commit)):
        require_disk_space(
            Path(constants.HF_HUB_CACHE),
            saved_bytes(files),
            f"The download of {files.settings.name}",
            "Set HF_HOME to a folder on another disk.",
        )
