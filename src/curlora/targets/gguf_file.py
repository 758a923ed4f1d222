"""Read a GGUF file's metadata, and load its weights as a fine-tune of the reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import torch
from transformers import AutoModelForCausalLM, GgufConfig

from curlora.checkpoints.shared_base import SharedBase
from curlora.data.fingerprints import FileStamps, file_digest
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.gelu import fuse_activations
from curlora.model.learner import Learner
from curlora.model.loading import prepare_model
from curlora.model.tensors import is_out_of_memory
from curlora.store.diff_records import Deployment
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.sources import LocalSource

_FULL_PRECISION = ("F64", "F32", "F16", "BF16")
_LOADING_BAR = "transformers.modeling_gguf_pytorch_utils.tqdm"
_SHAPE = {"block_count": "num_hidden_layers", "embedding_length": "hidden_size"}


class GgufFile:
    """One GGUF file of a whole model.

    Args:
        name: Its path, as the user gave it.
    Raises:
        InputError: It is missing, damaged, or not a whole model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name).expanduser()
        if not self.path.is_file():
            raise InputError(f"{name}: there is no such file. Download one that is on the Hub.")
        self._stamps = FileStamps.of(self.path)
        try:
            reader = gguf.GGUFReader(self.path)
            self.metadata: dict[str, Any] = {k: f.contents() for k, f in reader.fields.items()}
        except OSError as error:
            raise InputError(f"{name}: cannot be read ({error}). Check its permissions.") from None
        except (ValueError, LookupError, OverflowError):
            raise InputError(
                f"{name}: is not a whole GGUF file. Its download or its conversion may have been "
                "cut short, or it may be a Git LFS pointer. Make or fetch it again."
            ) from None
        self._kinds = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        if self.metadata.get("general.type") == "adapter":
            raise InputError(
                f"{name}: is a LoRA, and not a whole model. Serve it with `llama-server --lora`, "
                "and give that server's URL."
            )
        if self.metadata.get("split.count", 1) > 1:
            raise InputError(
                f"{name}: is one part of a model. Join the parts with `llama-gguf-split --merge`, "
                "or serve them and give the server's URL."
            )

    def setting(self, key: str) -> Any:
        """Return a setting of the file's architecture, such as "block_count", or None."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")

    def has_tensor(self, name: str) -> bool:
        """Return whether the file has a tensor of this name, as llama.cpp names them."""
        return name in self._kinds

    def describe(self) -> Deployment:
        """Return the file's size and precision."""
        kinds = {each.value: each.name for each in gguf.LlamaFileType}
        kind = kinds.get(self.metadata.get("general.file_type", -1))
        return Deployment(
            runtime="gguf",
            precision=kind and kind.partition("_")[2],  # "MOSTLY_Q4_K_M" or "ALL_F32"
            is_quantised=any(each not in _FULL_PRECISION for each in self._kinds.values()),
            size=self.path.stat().st_size,
        )

    def source(self, reference: ReferenceModel, title: str) -> LocalSource:
        """Return the file's weights as a source, with the reference's tokenizer and template.

        Raises:
            InputError: The file is of another model than the reference.
        """
        config = reference.config
        for key, name in _SHAPE.items():
            if self.setting(key) != getattr(config, name):
                raise InputError(
                    f"{self.name}: is another model than {reference.name}. Its {key} is "
                    f"{self.setting(key)}, and not {getattr(config, name)}. Give as --base the "
                    "model that it was made from."
                )
        own = reference.source()
        return LocalSource(
            title,
            reference,
            load=lambda: self._loaded(reference.shared, config),
            fingerprint=digest(own.fingerprint, file_digest(self.path)),
            guard=self._unchanged,
            location=Path(self.name).as_posix(),
            serving=own.serving,
        )

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        yield
        self._stamps.require_unchanged()

    @contextmanager
    def _loaded(self, shared: SharedBase, config: Any) -> Iterator[Learner]:
        """Yield the dequantised weights, in the reference's place, dtype and configuration.

        The configuration is not read from the file, since Transformers would lose parts of it,
        such as Llama 3's RoPE scaling, and the file would be blamed.
        """
        tokenizer = shared.tokenizer
        shared.free_model()
        config = deepcopy(config)
        config.tie_word_embeddings = not self.has_tensor("output.weight")
        vars(config).pop("quantization_config", None)
        loader: Any = AutoModelForCausalLM
        try:
            # This one bar of Transformers' cannot be turned off, and would garble ours.
            with patch(_LOADING_BAR, lambda tensors, **_: tensors, create=True):
                network, report = loader.from_pretrained(
                    self.path.parent,
                    gguf_file=str(self.path.resolve()),
                    config=config,
                    dtype=getattr(torch, shared.dtype),
                    device_map=shared.device,
                    quantization_config=GgufConfig(dequantize=True),  # or it would download kernels
                    output_loading_info=True,
                )
            if report["missing_keys"]:
                raise ValueError(f"it lacks {min(report['missing_keys'])}")
        except Exception as error:  # an unknown architecture or tensor may fail in any way
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.name}: Transformers cannot load its weights "
                f"({' '.join(str(error).split())[:200]}). Serve it with llama-server, and give "
                "that server's URL."
            ) from None
        fuse_activations(network)
        yield Learner.of(prepare_model(network, tokenizer.pretrained, tokenizer.max_length))
