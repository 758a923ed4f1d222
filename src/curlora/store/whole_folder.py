"""Write a folder so that it appears whole or not at all, even if the process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from curlora.errors import InputError
from curlora.store.files import storing


def require_new_or_empty(out: Path) -> None:
    """Raise `InputError` if `out` is a file, or a folder that has something in it."""
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{out}: is there already. Give a new or empty folder with --out.")


@contextmanager
def writing_whole_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder, and rename it to `out` if the context ends without an error."""
    with storing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            try:
                yield folder
            except SafetensorError as error:
                raise OSError(str(error)) from None
            move_into_place(folder, out)


def move_into_place(finished: Path, out: Path) -> None:
    """Rename a finished folder to `out`, which must be missing or empty."""
    with storing(out):
        if out.exists():
            out.rmdir()  # which fails unless it is empty
        finished.rename(out)
