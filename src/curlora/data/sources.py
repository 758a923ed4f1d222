"""From a source in the experiment to the file that holds it."""

from pathlib import Path

from curlora.data.hub import HubError, fetch_file
from curlora.errors import InputError, suggest
from curlora.experiment import Source
from curlora.experiment.builtin import BUILTIN


class MissingFileError(InputError):
    """A source's file is not there."""


def locate(source: Source, data_dir: Path | None) -> Path:
    if source.path:
        if not source.path.exists():
            raise MissingFileError(
                f"{source.path}: there is no such file. Paths are relative to the experiment file."
            )
        return source.path
    name = str(source.builtin)
    if name not in BUILTIN:
        raise InputError(f'"{name}" is not a built-in data set. {suggest(name, BUILTIN)}')
    data = BUILTIN[name]
    split = source.split or data.splits[0]
    if split not in data.splits:
        raise InputError(f'{name} has no split "{split}". {suggest(split, data.splits)}')
    expected = Path(name, f"{split}.parquet")
    if data_dir:
        if not (data_dir / expected).is_file():
            raise MissingFileError(
                f"{data_dir / expected}: there is no such file. Put it there, or leave out "
                "--data-dir (and CURLORA_DATA_DIR) to download from the Hub."
            )
        return data_dir / expected
    try:
        file = data.file.format(split=split)
        return fetch_file(data.repo, file, revision=data.revision, repo_type="dataset")
    except HubError as reason:
        raise MissingFileError(
            f"{name}: could not download {data.repo} ({reason}). To use a local copy, pass "
            f"--data-dir with a folder that holds {expected}."
        ) from None
