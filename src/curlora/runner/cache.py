"""Keep evaluations between commands, so that a base model is measured only once."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from curlora.errors import InputError, StorageError
from curlora.evaluation.drift import Reference
from curlora.model.language_model import LanguageModel
from curlora.runner.snapshots import Snapshot
from curlora.runtime import in_first_process, runtime
from curlora.store.files import read_table, write_atomically


class EvaluationCache(dict[str, Path]):
    """A `RunWriter`'s `shared` files, copied into Hugging Face's cache for other libraries.

    A file that is damaged, or that cannot be written, only costs the time to measure again.
    """

    def __init__(self) -> None:
        self._folder = Path(constants.HF_ASSETS_CACHE, "curlora")

    def __setitem__(self, key: str, file: Path) -> None:
        with suppress(StorageError):
            if not self.get(key):
                write_atomically(self._folder / f"{key}.parquet", file.read_bytes())

    def get(self, key: str, default: None = None) -> Path | None:  # type: ignore[override]
        with suppress(InputError):
            if read_table(file := self._folder / f"{key}.parquet", key) is not None:
                return file
        return None

    def reference(self, key: str, base: LanguageModel) -> Reference | None:
        with suppress(InputError):
            kept = runtime().once(lambda: Snapshot.read(self._folder / f"{key}.safetensors"))
            return Reference.of(
                base, kept.notes["sequences"], kept.notes["last"], kept.tensors["hidden"]
            )
        return None

    @in_first_process
    def keep(self, key: str, reference: Reference) -> None:
        notes = {"sequences": reference.sequences, "last": reference.last}
        with suppress(StorageError):
            Snapshot({"hidden": reference.hidden}, notes).write(self._folder / f"{key}.safetensors")
