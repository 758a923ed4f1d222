"""Record that a command began or failed, so that a folder's older results do not pass as new."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from curlora.errors import InputError, StorageError
from curlora.runtime import runtime
from curlora.store.files import storing
from curlora.store.folder import RunFolder
from curlora.store.manifest import FolderKind


@contextmanager
def recording_outcome(folder: RunFolder, kind: FolderKind) -> Iterator[None]:
    """Mark a folder's earlier results as superseded, unless the context ends without an error.

    The marker is a file that is created first and removed last, so it also survives a command that
    is killed. It is empty while the command runs, and holds the error if the command fails.

    Args:
        folder: Where the command will write. Nothing is marked unless it holds earlier results.
        kind: What the command writes. A folder of another kind is refused, and stays as it was.
    """
    if runtime().rank != 0 or folder.kind != kind:
        yield
        return
    marker = folder.last_command_file
    with storing(marker):
        marker.write_bytes(b"")
    try:
        yield
    except Exception as error:
        with suppress(OSError, InputError):
            reason = type(error).__name__
            # A message may quote a row.
            is_expected = isinstance(error, InputError | StorageError)
            if is_expected and folder.require_manifest().store_text:
                reason = str(error)
            marker.write_text(reason + "\n", encoding="utf-8", errors="replace")
        raise
    with storing(marker):
        marker.unlink(missing_ok=True)


def record_refusal(folder: RunFolder) -> None:
    """Mark a folder's earlier results as superseded by a command whose options were wrong.

    Args:
        folder: The command's `--out`. Nothing is marked unless it holds earlier results.
    """
    with suppress(OSError, InputError):
        if folder.kind:
            folder.last_command_file.write_text("its options were wrong\n", encoding="utf-8")
