"""Score a classifier that was exported for sentence-transformers, as that would serve it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.model.load_errors import loading


@dataclass(frozen=True)
class SentenceClassifier:
    """A sentence-transformers model whose `encode` gives the logits of some classes."""

    model: Any
    classes: list[str]

    @classmethod
    def load(
        cls, files: ModelFiles, classes: list[str], device: torch.device
    ) -> "SentenceClassifier":
        """Load the export in `files`, in float32. `classes` are those of its labels.json."""
        name = files.settings.name
        if not find_spec("sentence_transformers"):
            raise InputError(f"{name}: is run by sentence-transformers. Install that with pip.")
        from sentence_transformers import SentenceTransformer

        with loading(files, "weights"):
            model = SentenceTransformer(
                files.location, device=str(device), revision=files.commit, trust_remote_code=False
            )
        return cls(model.float(), classes)

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self.model.tokenizer

    def logits(self, rows: Sequence[tuple[str, ...]]) -> torch.Tensor:
        """Return the logits of some rows of one or two texts, of shape (rows, classes)."""
        inputs = [list(texts) if len(texts) > 1 else texts[0] for texts in rows]
        logits: torch.Tensor = self.model.encode(
            inputs, convert_to_tensor=True, show_progress_bar=False
        )
        if logits.shape[1] != len(self.classes):
            raise InputError(
                f"{self.tokenizer.name_or_path}: has {logits.shape[1]:,} outputs, and its "
                f"labels.json lists {len(self.classes):,} classes. Export it again."
            )
        return logits.cpu()
