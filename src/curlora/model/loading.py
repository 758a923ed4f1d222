"""Create a `Backbone`: load a model and its tokenizer, and speed the model up."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from curlora.adapter.sampling import prevent_repacking
from curlora.config.schema import MIXED
from curlora.data.model_files import ModelFiles, unsupported_error
from curlora.errors import InputError
from curlora.model.attention import PACKED_FAMILIES, enable_packing
from curlora.model.backbone import Backbone
from curlora.model.encoder import Encoder, head_modules
from curlora.model.four_bit import use_blockwise_products
from curlora.model.gelu import fuse_activations
from curlora.model.hardware import fit_threads_to_quota, keep_freed_memory, return_freed_memory
from curlora.model.language_model import LanguageModel
from curlora.model.load_errors import loading, refuse_missing_weights
from curlora.model.mixed_precision import use_bfloat16_products
from curlora.model.products import use_fast_products
from curlora.model.quantisation import import_bitsandbytes, quantization_arguments


def load_model(
    files: ModelFiles, device: torch.device, dtype: str, tokenizer: Any = None
) -> Backbone:
    """Load a causal language model or an encoder, freeze its weights, and apply our speed-ups.

    Args:
        files: The model's location and settings.
        device: Where to put the model, unless the settings have a `device_map`.
        dtype: The name of a torch dtype, or `bfloat16-mixed`.
        tokenizer: A tokenizer to use in place of the model's.
    Returns:
        An `Encoder` or a `LanguageModel`.
    """
    is_mixed = dtype == MIXED
    if is_mixed:
        dtype = "float32"
    if is_mixed and not (files.encoder or files.config.get("model_type") in PACKED_FAMILIES):
        raise InputError(
            f"`model.dtype: {MIXED}` is not proven for {files.config.get('model_type')} models. "
            "Use `float32`."
        )
    if device.type == "cpu":
        return_freed_memory()
    network = load_network(files, device, dtype)
    if is_mixed:
        use_bfloat16_products(network)
    if device.type == "cpu":
        fit_threads_to_quota()
        keep_freed_memory()
        use_fast_products(network)
        use_blockwise_products(network)
    prevent_repacking(network)
    fuse_activations(network)
    tokenizer = tokenizer or load_tokenizer(files)
    model: Backbone
    if files.encoder:
        has_head = files.predicts_tokens
        masked_lm = load_network(files, device, dtype, AutoModelForMaskedLM) if has_head else None
        model = Encoder(network, tokenizer, files, masked_lm)
    else:
        model = prepare_model(network, tokenizer, files.max_length)
        if _is_bidirectional(model):
            raise unsupported_error(files.settings.name, type(network).__name__)
    if files.settings.gradient_checkpointing:
        # Transformers renamed it in 5.23.
        getattr(network, "activation_checkpointing_enable", network.gradient_checkpointing_enable)()
        # It adds a hook that makes even a frozen model's activations need gradients.
        network.disable_input_require_grads()
    return model


def prepare_model(
    network: PreTrainedModel, tokenizer: Any, max_length: int | None = None
) -> LanguageModel:
    """Freeze a network, patch it for packed batches if possible, and return a `LanguageModel`.

    Args:
        network: A causal language model. It is changed for good, so use `borrow` for a user's.
        tokenizer: The model's tokenizer.
        max_length: The model's context length in tokens, if there is a limit.
    """
    network.eval().requires_grad_(False)
    return LanguageModel(network, tokenizer, max_length, packs=enable_packing(network))


def load_network(
    files: ModelFiles, device: torch.device, dtype: str, loader: Any = None
) -> PreTrainedModel:
    """Load a Transformers model, frozen and in evaluation mode, and check for missing weights.

    Args:
        files: The model's location and settings, including any quantisation.
        device: Where to put the model. On a GPU, a `device_map` in the settings takes precedence.
        dtype: The name of a torch dtype.
        loader: The class whose `from_pretrained` is called. By default `auto_class(files)`.
    """
    heads = head_modules(files.encoder) if files.encoder else []
    import_bitsandbytes()
    quantization = quantization_arguments(files, dtype, [] if loader else heads)
    # Only a classifier comes with the layers that follow its encoder.
    optional_prefixes: tuple[str, ...] = ()
    if not (loader or files.classes):
        optional_prefixes = tuple(f"{path}." for path in heads)
    text_config = files.config.get("text_config") or files.config
    if files.folder:
        files.read_json("generation_config.json")  # Transformers passes over a malformed one
    with loading(files, "weights"):
        loaded: Any = (loader or auto_class(files)).from_pretrained(
            files.location,
            dtype=getattr(torch, dtype),
            device_map=device if device.type == "cpu" else files.settings.device_map or device,
            # Transformers 5.17 would choose an attention that leaves out Gemma 2's soft-capping.
            attn_implementation="eager" if text_config.get("attn_logit_softcapping") else None,
            use_safetensors=True,
            use_kernels=False,  # or else, on a GPU, code is fetched from the Hub and run
            output_loading_info=True,
            **_source_arguments(files),
            **quantization,
        )
    network: PreTrainedModel = loaded[0]
    missing = [key for key in loaded[1]["missing_keys"] if not key.startswith(optional_prefixes)]
    refuse_missing_weights(files, network, missing, loaded[1]["unexpected_keys"])
    network.eval().requires_grad_(False)
    return network


def auto_class(files: ModelFiles) -> Any:
    """Return the Transformers `AutoModelFor...` class that loads the model in `files`.

    Raises:
        InputError: The model's type is unsupported, or needs remote code that is not trusted.
    """
    name = files.settings.name
    model_type = files.config.get("model_type")
    if files.encoder:
        return AutoModelForSequenceClassification
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    decoder = (files.config.get("text_config") or {}).get("model_type")
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and (
        decoder in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ):
        return AutoModelForImageTextToText  # Mistral 3 has no class for text alone
    if "auto_map" not in files.config:
        raise unsupported_error(name, f"a model of type {model_type}")
    if not files.settings.trust_remote_code:
        raise InputError(
            f"model {name}: it comes with its own Python code. If you trust that code, set "
            "`model.trust_remote_code: true`, or give --trust-remote-code to `diff` or `repair`."
        )
    return AutoModelForCausalLM


def load_config(files: ModelFiles) -> Any:
    """Load and return the model's Transformers configuration, or raise `InputError`."""
    with loading(files, "configuration"):
        return AutoConfig.from_pretrained(files.location, **_source_arguments(files))


def load_tokenizer(files: ModelFiles) -> Any:
    """Load and return the model's fast tokenizer, or raise `InputError` if it has none."""
    if files.folder:
        files.read_json("tokenizer_config.json")  # raises if a value has the wrong type
    with loading(files, "tokenizer"):
        # Where mistral-common is installed, tekken.json would otherwise give another backend.
        tokenizer = AutoTokenizer.from_pretrained(
            files.location, mistral_format=False, **_source_arguments(files)
        )
    # Given no files, Transformers builds a tokenizer that knows only its special tokens.
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"model {files.settings.name}: it has no tokenizer.json. Save the tokenizer beside "
            "the model, with `save_pretrained`."
        )
    return tokenizer


def _source_arguments(files: ModelFiles) -> dict[str, Any]:
    """Return the `revision` and `trust_remote_code` arguments for `from_pretrained`."""
    return {"revision": files.commit, "trust_remote_code": files.settings.trust_remote_code}


def _is_bidirectional(model: LanguageModel) -> bool:
    """Return whether the model is bidirectional: later tokens change earlier hidden states.

    Some encoders load as causal models without any error.
    """
    if model.packs:
        return bool(getattr(model.network.config, "use_bidirectional_attention", False))
    with model.eval_mode():
        first, second = (model.hidden([[5, 6, ending]], [3])[0].float() for ending in (7, 8))
    tolerance = 1e-5 if model.network.dtype == torch.float32 else 2e-2
    return bool((first - second).norm() > tolerance * first.norm())


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings and loading bars inside the context. Errors still show."""
    settings = transformers.utils.logging
    loggers = map(logging.getLogger, ("transformers", "huggingface_hub", "bitsandbytes"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    # Only Transformers' own bars: the Hub's show a download that may take minutes.
    hook = settings.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="(torch|transformers|peft|bitsandbytes)")
            yield
    finally:
        settings.set_tqdm_hook(hook)
        for logger, level in levels.items():
            logger.setLevel(level)
