"""Find and download a model, and read its configuration and tokenizer without torch."""

import json
import re
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from curlora.config import ModelSettings
from curlora.data.encoders import (
    AVERAGING_KEY,
    FAMILIES,
    Family,
    class_names,
    family_of,
    is_classifier,
    pooling_modes,
)
from curlora.data.fingerprints import file_digests
from curlora.data.hub import HubError, HubFileNotFoundError, cached_file, fetch_file
from curlora.data.json_settings import read_settings, wrong_type_error
from curlora.errors import InputError
from curlora.hashing import digest

_CONTEXT_LENGTH_KEYS = ("n_positions", "max_position_embeddings", "max_seq_len")
# A revision hashes all three groups. Older run folders recorded the first group, or the first two.
_HASHED_PATTERN_GROUPS = (
    ("*.safetensors", "config.json", "*token*.json", "chat_template.*", "*.py"),
    ("tekken.json", "*.model", "vocab.*", "merges.txt"),
    ("additional_chat_templates/*", "*.safetensors.index.json"),
)
_DOWNLOAD_PATTERNS = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelFiles:
    """A model's location and parsed config.json. The weights are not loaded."""

    settings: ModelSettings
    config: dict[str, Any]
    folder: Path | None = None  # set for a local model
    commit: str | None = None  # set for a model on the Hub
    known_as: str | None = None  # the revision that a run folder recorded

    @property
    def location(self) -> str:
        """The model's folder or, for a model on the Hub, its repository id."""
        return str(self.folder or self.settings.name)

    @property
    def max_length(self) -> int | None:
        """The model's context length in tokens, or None if its configuration has none."""
        return position_limit(self.config)

    @property
    def saved_dtype(self) -> str:
        """The dtype that the configuration names: bfloat16, float16, or otherwise float32."""
        name = self.config.get("dtype") or self.config.get("torch_dtype")
        return str(name) if name in ("bfloat16", "float16") else "float32"

    @property
    def saved_quantisation(self) -> str | None:
        """The method that the saved weights are quantised by, such as "bitsandbytes", or None."""
        settings = self.config.get("quantization_config")
        return str(settings.get("quant_method", "bitsandbytes")) if settings else None

    @property
    def stays_quantised(self) -> bool:
        """Whether the saved weights are quantised, and are not dequantised as they are loaded."""
        return self.saved_quantisation not in (None, "mxfp4", "fp8")

    @property
    def encoder(self) -> Family | None:
        """The model's family if it is an encoder, and otherwise None."""
        return family_of(self.config)

    @property
    def classes(self) -> list[str]:
        """The class names of an encoder with a classification head. Empty for other models."""
        return class_names(self.config) if self.encoder and is_classifier(self.config) else []

    @cached_property
    def sentence_modules(self) -> dict[str, str]:
        """The subfolder of each sentence-transformers module, keyed by the module's class name.

        Empty unless the model is an encoder with a modules.json.
        """
        path = self.find("modules.json") if self.encoder else None
        if not path:
            return {}
        try:
            return {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(path.read_bytes())}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{path}: cannot be read ({error}). Save the model again.") from None

    @property
    def saved_pooling(self) -> str:
        """The pooling of hidden states that the encoder was saved with, such as "cls" or "mean"."""
        if "Pooling" in self.sentence_modules and not self.classes:
            settings = self.read_json(f"{self.sentence_modules['Pooling']}/config.json")
            return " and ".join(pooling_modes(settings)) or "unknown"
        default = "mean" if self.config.get(AVERAGING_KEY) else "cls"
        return str(self.config.get("classifier_pooling", default))

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model has a language-modelling head, either causal or masked."""
        # Sentence-transformers saves only the encoder, whatever its configuration says.
        is_masked = re.search(
            r"MaskedLM|\bBertForPreTraining", str(self.config.get("architectures"))
        )
        return not self.encoder or bool(is_masked and not self.sentence_modules)

    @property
    def title(self) -> str:
        """The model's name for messages, with the short commit hash if it comes from the Hub."""
        return self.settings.name + (f" at revision {self.commit[:12]}" if self.commit else "")

    def with_settings(self, **changes: Any) -> "ModelFiles":
        """Return the same model with some of its settings changed."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def revision(self) -> str:
        """Return the Hub commit, or a digest of a local model's weights, config and tokenizer.

        If `known_as` is an older release's digest of the same files, `known_as` is returned, so
        that the run folder's stored keys stay valid.
        """
        return str(self.known_as) if self.is_revision(self.known_as) else self._revisions[0]

    def is_revision(self, recorded: str | None) -> bool:
        """Return whether a `recorded` revision, from any release, matches the model's files."""
        return recorded in self._revisions

    @property
    def stored_digest(self) -> str:
        """The Hub commit, or the digest of the fewest files, which identifies a checkpoint.

        The digest can leave out some tokenizer files, as a checkpoint's tokenizer is never used.
        """
        return self._revisions[-1]

    @cached_property
    def _revisions(self) -> list[str]:
        """The current revision, then the digests that older releases computed from fewer files."""
        if self.folder is None:
            return [str(self.commit)]
        first, second, third = (
            file_digests(self.folder, patterns) for patterns in _HASHED_PATTERN_GROUPS
        )
        return [digest(first + second + third), digest(first + second), digest(first)]

    def tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer, or None if the model has no tokenizer.json."""
        path = self.find("tokenizer.json")
        if not path:
            return None
        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(
                f"{path}: cannot be read ({error}). Save or copy the tokenizer again."
            ) from None

    def find(self, name: str) -> Path | None:
        """Return the path of the model's file `name`, downloading the file if necessary.

        Returns None if the file does not exist or cannot be downloaded.
        """
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        repo, commit = self.settings.name, self.commit
        try:
            path = cached_file(repo, name, revision=commit)
            return path or fetch_file(repo, name, revision=commit)
        except HubError:
            return None

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the parsed contents of the model's JSON file `name`, or {} if it is missing."""
        path = self.find(name)
        return read_settings(path) if path else {}


class ModelUnavailableError(InputError):
    """The model's files could not be downloaded from the Hub."""


def find_model(settings: ModelSettings, base_folder: Path, *, refresh: bool = True) -> ModelFiles:
    """Locate a model in a folder or on the Hub, read its config.json, and return `ModelFiles`.

    No weights are downloaded. Raises `InputError` if the model is missing or of an unsupported
    kind, or if a setting does not apply to it.

    Args:
        settings: The model's name and revision.
        base_folder: The folder that a relative path starts from.
        refresh: If False, use a cached configuration without asking the Hub.
    """
    name, revision = settings.name, settings.revision
    folder = base_folder / Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise InputError(f"model {name}: `revision` has no effect on a folder. Remove it.")
        files = ModelFiles(settings, read_settings(folder / "config.json"), folder=folder)
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
        raise InputError(f"model {name}: there is no such folder. Give a folder, or a Hub id.")
    else:
        try:
            path = None if refresh else cached_file(name, "config.json", revision=revision)
            path = path or fetch_file(name, "config.json", revision=revision)
        except HubError as reason:
            kind = InputError if isinstance(reason, HubFileNotFoundError) else ModelUnavailableError
            raise kind(
                f"model {name}: could not download it ({reason}). Check the name, or pass "
                "{option} with a folder that holds the model.",
                option="--model",
            ) from None
        files = ModelFiles(settings, read_settings(path), commit=path.parent.name)
    _refuse_mlx_quantisation(files)
    architectures = files.config.get("architectures") or []
    if files.encoder:
        padding = files.config.get("pad_token_id", 1)
        if files.encoder.counts_from_padding and not isinstance(padding, int):
            raise wrong_type_error(Path(name, "config.json"), "pad_token_id", padding, "a number")
        return _resolve_pooling(files)
    if files.config.get("is_encoder_decoder") or any("MaskedLM" in a for a in architectures):
        raise unsupported_error(name, (architectures or [files.config.get("model_type")])[0])
    for key in ("pooling", "new_head"):
        if getattr(settings, key):
            raise InputError(f"model {name}: `{key}` has an effect only on an encoder. Remove it.")
    return files


def _refuse_mlx_quantisation(files: ModelFiles) -> None:
    """Raise `InputError` for weights quantised by MLX-LM, which Transformers cannot load."""
    packing = files.config.get("quantization")
    method = (files.config.get("quantization_config") or {}).get("quant_method")
    if isinstance(packing, dict) and "group_size" in packing and not method:
        name = files.settings.name
        raise InputError(
            f"model {name}: is quantised in MLX's own format. Run `mlx_lm.convert --hf-path "
            f"{shlex.quote(name)} --dequantize --mlx-path {shlex.quote(Path(name).name)}-bf16`, "
            "and give the folder that it writes."
        )


def _resolve_pooling(files: ModelFiles) -> ModelFiles:
    """Return `files` with an encoder's `pooling` setting filled in, for the run folder to record.

    The default is the pooling that the model was saved with. Raises `InputError` if the result is
    neither "cls" nor "mean".
    """
    pooling = files.settings.pooling or files.saved_pooling
    if pooling not in ("cls", "mean"):
        raise InputError(
            f'model {files.settings.name}: its own pooling is "{pooling}", which is not offered. '
            "Set `model.pooling` to cls or mean."
        )
    return files.with_settings(pooling=pooling)


def download_model(files: ModelFiles) -> None:
    """Download a model's weights and tokenizer into the Hub cache.

    Args:
        files: The result of `find_model`. For a local model, nothing is done.
    """
    if files.folder:
        return
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    settings = files.settings
    patterns = list(_DOWNLOAD_PATTERNS)
    if settings.trust_remote_code:
        patterns.append("*.py")
    try:
        snapshot_download(
            settings.name, revision=files.commit, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except (httpx.HTTPError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model {settings.name}: could not download it ({reason}).") from None


def unsupported_error(name: str, kind: object) -> InputError:
    """Return the error to raise for a model that is neither a decoder nor a known encoder.

    Args:
        name: The model's name in the experiment.
        kind: Its architecture or type.
    """
    return InputError(
        f"model {name}: {kind} is not a causal language model, nor an encoder of a supported type. "
        "Encoder-decoders, such as T5, are not supported. Use a model that reads left to right, "
        f"such as GPT-2 or Llama, or one of these encoders: {', '.join(FAMILIES)}."
    )


def position_limit(config: dict[str, Any]) -> int | None:
    """Return the context length in tokens from a parsed config.json, or None if none is given."""
    config = config.get("text_config") or config
    limit: int | None = next((config[key] for key in _CONTEXT_LENGTH_KEYS if config.get(key)), None)
    family = family_of(config)
    if limit and family and family.counts_from_padding:
        return limit - int(config.get("pad_token_id", 1)) - 1
    return limit
