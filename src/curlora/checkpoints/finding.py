"""Read a saved adapter or model, and check that it can be compared with its base model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from peft.utils import CONFIG_NAME

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.folders import added_tokens, is_stage, local_path
from curlora.checkpoints.folding import fold_if_exact
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.snapshots import Snapshot
from curlora.checkpoints.starting import read_starting_point
from curlora.config import ModelSettings
from curlora.data.fingerprints import FileStamps
from curlora.data.model_files import ModelFiles, find_model
from curlora.data.saved_weights import folder_of
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.store.finding_records import Finding

BASE_TITLE = "the base model"


@dataclass(frozen=True)
class Checkpoint:
    """A saved adapter for the base model, or a saved model with the same vocabulary.

    Args:
        title: What reports call it.
        digest: A hash of its weights and its settings.
        weights: An adapter's weights, or the files of a whole model.
        notices: What to tell the user about how it is read.
        findings: What looks wrong with it.
        stamps: Its files, as they were before they were hashed.
    """

    title: str
    digest: str
    weights: Snapshot | ModelFiles
    notices: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    stamps: FileStamps = field(default_factory=FileStamps)

    @classmethod
    def of_base(cls) -> "Checkpoint":
        """Return the checkpoint that leaves the base model as it is."""
        return cls(BASE_TITLE, "", Snapshot.empty())

    @contextmanager
    def loaded(self, base: SharedBase) -> Iterator[Learner]:
        """Yield this checkpoint as a `Learner`, inside a context.

        An adapter is attached to the shared `base` model. A whole model is loaded in its place.
        """
        if isinstance(self.weights, Snapshot):
            with base.restored(self.weights) as learner:
                fold_if_exact(learner)
                yield learner
        else:
            # With the base model's tokenizer, so that every model is shown the same tokens.
            yield Learner.of(base.load_model(self.weights, base.tokenizer.pretrained))

    @contextmanager
    def measuring(self, base: SharedBase) -> Iterator[None]:
        """Wrap one measurement, and raise `InputError` if the model's files changed meanwhile.

        Weights are read late, and may stay mapped to their files. A result is stored under the
        digest taken earlier, so it is valid only if neither this checkpoint's files nor those of
        `base` have changed since. Any `InputError` is prefixed with the checkpoint's title.
        """
        try:
            yield
            base.base_stamps.require_unchanged()
            self.stamps.require_unchanged()
        except InputError as error:
            raise InputError(f"checkpoint {self.title}: {error}") from None


def find_checkpoints(base: SharedBase, names: Sequence[str]) -> list[Checkpoint]:
    """Return a `Checkpoint` with a distinct title for each folder or Hub id in `names`.

    Each is checked to be comparable with the `base` model.
    """
    titles = distinct_titles(names)
    return [find_checkpoint(base, name, title) for name, title in zip(names, titles, strict=True)]


def find_checkpoint(
    base: SharedBase, name: str, title: str, shown: str | None = None
) -> Checkpoint:
    """Read one saved adapter, run stage or whole model, and return it as a `Checkpoint`.

    Args:
        base: The model that it is to be compared with.
        name: Its folder or Hub id.
        title: What reports call it.
        shown: The path that messages give for it, if it is about to be moved there.
    """
    stamps = FileStamps.of(Path(name).expanduser())  # before anything is read or hashed
    path = local_path(name)
    if (folder_of(path) / CONFIG_NAME).is_file() or is_stage(path):
        adapter = read_starting_point(path, base.files, shown)
        if adapter.snapshot.kind == "full" and base.files.settings.quantize:
            raise InputError(f"--quantize: {name} is a whole model, and not an adapter. Remove it.")
        return Checkpoint(
            title, adapter.digest, adapter.snapshot, adapter.notices, adapter.findings, stamps
        )
    files = find_whole_model(name, base.files.settings, base.tokenizer)
    added = files.folder and added_tokens(files.folder, base.files)
    notices = [f"{shown or name}: {added}"] if added else []
    return Checkpoint(title, files.stored_digest, files, notices, stamps=stamps)


def find_whole_model(name: str, base: ModelSettings, tokenizer: ModelTokenizer) -> ModelFiles:
    """Return the files of a whole model, after checking that it has the base's vocabulary.

    Args:
        name: The model's folder or Hub id.
        base: The base model's settings, which also apply to this model.
        tokenizer: The base model's tokenizer. `InputError` is raised unless each of its tokens has
            the same id in the other model.
    """
    files = find_model(base.model_copy(update={"name": name, "revision": None}), Path())
    other_tokenizer = files.tokenizer()
    if (
        other_tokenizer
        and not tokenizer.raw.get_vocab().items() <= other_tokenizer.get_vocab().items()
    ):
        raise InputError(
            f"checkpoint {name}: its vocabulary is not that of {base.name}, so the two cannot be "
            "compared. Give the model that it was trained from."
        )
    return files


def distinct_titles(names: Sequence[str]) -> list[str]:
    """Return a title for each checkpoint: the fewest last path parts that tell all apart.

    Raises `InputError` if a checkpoint is given twice.
    """
    parts = [Path(name).absolute().parts if Path(name).exists() else (name,) for name in names]
    for depth in range(1, max(map(len, parts)) + 1):
        titles = ["/".join(each[-depth:]) for each in parts]
        if len(set(titles)) == len(titles):
            return titles
    raise InputError("A checkpoint is given twice. Give each once.")
