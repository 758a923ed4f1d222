"""Create a `Backbone`: load a model and speed it up, or borrow a model that is in memory."""

import logging
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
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
from curlora.data.model_files import ModelFiles, position_limit, unsupported_error
from curlora.data.saved_weights import weights_problem, whole_model_problem
from curlora.errors import InputError
from curlora.model.attention import PACKED_FAMILIES, enable_packing, use_packed_attention
from curlora.model.backbone import Backbone
from curlora.model.encoder import Encoder, head_modules
from curlora.model.four_bit import use_blockwise_products
from curlora.model.gelu import fuse_activations
from curlora.model.hardware import fit_threads_to_quota, keep_freed_memory, return_freed_memory
from curlora.model.language_model import LanguageModel
from curlora.model.mixed_precision import use_bfloat16_products
from curlora.model.products import use_fast_products
from curlora.model.quantisation import import_bitsandbytes, quantization_arguments
from curlora.model.tensors import seeded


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


@contextmanager
def borrow(
    network: Any, tokenizer: Any, earlier: LanguageModel | None = None
) -> Iterator[LanguageModel]:
    """Temporarily wrap a user's in-memory model as a `LanguageModel`, for evaluation.

    Nothing is frozen. Batches are packed only if a trial batch gives the same hidden states packed
    as padded, since a trainer may have patched the layers. On exit, the attention implementation,
    every module's training mode and all random state are restored, so training goes on exactly as
    it would have.

    Args:
        network: A Transformers causal language model, with or without a PEFT adapter.
        tokenizer: The model's tokenizer.
        earlier: What an earlier call yielded for this network, to avoid repeating the trials.
    Yields:
        The model, in evaluation mode.
    """
    modes = {module: module.training for module in network.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    if hasattr(network, "get_base_model"):
        settings = network.active_peft_config
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise InputError("A prompt-tuned model cannot be evaluated in memory. Give its folder.")
        network = network.get_base_model()  # which holds the adapter's layers
    config = network.config
    text_config = config.get_text_config()
    attention = config._attn_implementation_internal  # its setter would reach sub-configurations
    # With this on, a mixture of experts computes its balancing loss, which fails in generation.
    routing = (
        {"output_router_logits": True} if vars(text_config).get("output_router_logits") else {}
    )
    vars(text_config).update(dict.fromkeys(routing, False))
    repacking = [m for m in modes if getattr(m, "support_avx512bf16_for_cpu", False)]
    prevent_repacking(network)
    try:
        with seeded(0, network.device):
            network.eval()
            model = earlier or LanguageModel(
                network, tokenizer, position_limit(network.config.to_dict())
            )
            if earlier:
                packs = model.packs and use_packed_attention(network)
            else:
                packs = _try_packing(model)
            if not packs:
                config._attn_implementation_internal = attention
                model.packs = False
            yield model
    finally:
        config._attn_implementation_internal = attention
        vars(text_config).update(routing)
        for module in repacking:
            module.support_avx512bf16_for_cpu = True
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, was_training in modes.items():
            module.training = was_training


def _try_packing(model: LanguageModel) -> bool:
    """Turn packing on, and return whether a trial batch's hidden states match the padded ones."""
    trial = [[5, 6, 7], [8, 9]]
    with model.eval_mode():
        padded = model.hidden(trial).float()
        model.packs = use_packed_attention(model.network)
        try:
            error = (model.hidden(trial).float() - padded).norm() / padded.norm()
            model.hidden([[5]])  # as in generation, once one row is left
        except Exception:  # a patched layer may fail in any way
            return False
    is_exact = model.network.dtype == torch.float32 and not torch.is_autocast_enabled(
        model.device.type
    )
    return model.packs and bool(error < (1e-4 if is_exact else 3e-2))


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


def refuse_missing_weights(
    files: ModelFiles, network: PreTrainedModel, missing: Collection[str], unused: Collection[str]
) -> None:
    """Raise `InputError` if weights are missing, since Transformers initialises them at random.

    Args:
        files: The model's files.
        network: The network that was loaded from those files.
        missing: The names of the weights that the network needs and the files lack.
        unused: The names of the tensors in the files that the network did not use.
    """
    if not missing:
        return
    name = files.settings.name
    problem = _weight_files_problem(files)
    if problem:
        raise InputError(f"model {name}: {problem}")
    if any(".lora_" in key or ".base_layer." in key for key in unused):
        cause = (
            "They hold an adapter that was not merged. Save `model.merge_and_unload()`, or save "
            "the adapter alone, with PEFT's `save_pretrained`."
        )
    elif not any(key.startswith(f"{network.base_model_prefix}.") for key in missing):
        cause = "Use a model that was saved with its head."
    elif unused:
        cause = (
            f"They hold others, such as {min(unused)}. Give it its own config.json, or save it "
            "again, with Transformers' `save_pretrained`."
        )
    else:
        cause = "Save the whole model again, with its head, or give it its own config.json."
    raise InputError(
        f"model {name}: its files lack {len(missing)} of the weights of a "
        f"{type(network).__name__}, such as {min(missing)}. {cause}"
    )


def _weight_files_problem(files: ModelFiles) -> str | None:
    """Return a description of what is wrong with a model's weight files, or None if nothing is.

    The libraries report such problems only vaguely.
    """
    if files.folder:
        return weights_problem(files.folder)
    config = files.find("config.json")
    return whole_model_problem(config.parent) if config else None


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


@contextmanager
def loading(files: ModelFiles, part: str) -> Iterator[None]:
    """Turn a library's error inside the context into an `InputError` that names the model.

    Args:
        files: The model that is being loaded.
        part: What is being loaded, for the message: such as "weights" or "tokenizer".
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a malformed file or setting may fail in any way
        reason = _error_reason(error)
        problem = _weight_files_problem(files) if part == "weights" else None
        if problem:
            raise InputError(f"model {files.settings.name}: {problem}") from None
        if "Validation error for" in reason:  # whichever part reads it first
            part = "config.json"
        if part == "weights" and "ignore_mismatched_sizes" in reason:
            reason = "Their shapes are not those in its config.json. Give it its own config.json."
        if part == "weights" and "file named model.safetensors" in reason:
            reason = (
                "It has no model.safetensors. If it has a .bin file, convert that with "
                f"`{_saving_class(files)}.from_pretrained({files.location!r})"
                ".save_pretrained(FOLDER)`, and save the tokenizer there too."
            )
        if part == "tokenizer" and files.find("tokenizer.model") and not find_spec("sentencepiece"):
            reason = "It is a SentencePiece model. Run `pip install sentencepiece protobuf`."
        name = files.settings.name
        raise InputError(f"model {name}: its {part} cannot be loaded. {reason}") from None


def _error_reason(error: Exception) -> str:
    """Return a short reason for a library's error, to put into a message for the user.

    The reason is the error's first line, plus the second line if the first ends in a colon.
    """
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    if first.endswith(":") and rest:
        first = f"{first} {rest[0]}"
    if isinstance(error, OSError | ValueError | RuntimeError | ImportError):
        return first
    return f"A setting may be wrong. Transformers says: {first}"


def _saving_class(files: ModelFiles) -> str:
    """Return the name of the Transformers class to suggest for converting a .bin checkpoint."""
    architectures = files.config.get("architectures") or ["AutoModel"]
    return str(architectures[0]) if files.encoder else "AutoModelForCausalLM"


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
