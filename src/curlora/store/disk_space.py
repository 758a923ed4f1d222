"""Check that a disk has room for what a command will write, before it starts."""

import shutil
from pathlib import Path

from curlora.errors import InputError


def require_disk_space(folder: Path, needed: float, purpose: str, advice: str) -> None:
    """Raise `InputError` unless the disk of `folder`, which need not exist yet, has room.

    Args:
        folder: Where the files will go.
        needed: Their size in bytes.
        purpose: What needs the room, such as "The repair".
        advice: How to use another disk.
    """
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise InputError(
            f"{purpose} needs about {needed / 1e9:,.1f} GB in {folder}, and {free / 1e9:,.1f} GB "
            f"is free. {advice}"
        )
