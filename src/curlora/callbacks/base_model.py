"""Find the base model where turning an adapter off does not give it, as in full fine-tuning."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import starmap
from os import PathLike, fspath
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import constants
from peft.tuners import lora
from safetensors import SafetensorError, safe_open

from curlora.checkpoints.folders import base_files, require_decoder
from curlora.model.loading import load_network, quiet_libraries

_WEIGHT_FILES = "model*.safetensors"
_COMPARED_MATRICES = 8
_ROUNDING = 0.005  # splitting a weight in bfloat16 moves it by less than this share of its norm
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


def load_base(base: Any, like: Any) -> Any:
    """Return the network that a user gave as `base`, loading it if it was given by name.

    Args:
        base: A folder, a Hub id or a model.
        like: The model in training, whose device and precision a loaded base gets.
    """
    if not isinstance(base, str | PathLike):
        return base
    dtype = str(like.dtype).removeprefix("torch.")
    with quiet_libraries(), torch.random.fork_rng():
        return load_network(require_decoder(base_files(fspath(base))), like.device, dtype)


def differs_from_its_files(network: Any) -> bool:
    """Return whether a model's weights have changed since it was loaded. False if unknown.

    Args:
        network: A Transformers model. A few of its matrices are compared with the saved ones.
    """
    # Embeddings are left out, since adding a token changes them and trains nothing.
    embeddings = (network.get_input_embeddings(), network.get_output_embeddings())
    skipped = {id(getattr(layer, "weight", None)) for layer in embeddings}
    weights = {
        name: weight
        for name, weight in network.named_parameters()
        if weight.requires_grad and weight.dim() == 2 and id(weight) not in skipped
    }
    adapted = {
        f"{name.removeprefix('base_model.model.')}.weight": layer
        for name, layer in network.named_modules()
        if isinstance(layer, lora.Linear)
    }

    def differs_from(folder: Path) -> bool:
        is_trained = any(starmap(_has_changed, _beside_saved(weights, folder)))
        return is_trained or any(starmap(_merges_to_other_weights, _beside_saved(adapted, folder)))

    folders = _saved_copies(str(network.name_or_path))
    return bool(folders) and all(map(differs_from, folders))


def _saved_copies(name: str) -> list[Path]:
    """Return the folders with weights that the model called `name` may have been loaded from.

    A model does not record its revision on the Hub, so each revision in the Hub's cache counts.
    Nothing is downloaded.
    """
    if name and Path(name).is_dir():
        folders = [Path(name)]
    else:
        repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        folders = sorted(repository.glob("snapshots/*"))
    return [folder for folder in folders if any(folder.glob(_WEIGHT_FILES))]


def _beside_saved(parts: dict[str, Any], folder: Path) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yield a few of a model's `parts`, each with the tensor that `folder` has under its name."""
    for path in sorted(folder.glob(_WEIGHT_FILES)):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            names = sorted(parts.keys() & set(file.keys()))
            for name in names[:: max(1, len(names) // _COMPARED_MATRICES)]:
                yield parts[name], file.get_tensor(name)


def _has_changed(weight: torch.Tensor, saved: torch.Tensor) -> bool:
    """Return whether `weight` differs from `saved` in every dtype it may have been loaded in.

    Tensors that cannot be compared (other shapes, or quantised) count as unchanged.
    """
    if weight.shape != saved.shape or not saved.is_floating_point():
        return False
    current = weight.detach().cpu()
    return not any(torch.equal(current, saved.to(dtype).to(current.dtype)) for dtype in _PRECISIONS)


@torch.no_grad()
def _merges_to_other_weights(layer: lora.Linear, saved: torch.Tensor) -> bool:
    """Return whether a LoRA layer's weight and update add up to something other than `saved`.

    PiSSA and its like move a part of the weight into the adapter, so only the sum can be compared.
    Quantised weights count as unchanged.
    """
    weight = cast(torch.Tensor, layer.get_base_layer().weight)
    if weight.shape != saved.shape or not (
        weight.is_floating_point() and saved.is_floating_point()
    ):
        return False
    updates = [layer.get_delta_weight(n) for n in layer.active_adapters if n in layer.lora_A]
    merged = sum(updates, weight.float()).cpu()
    return bool(torch.dist(merged, saved.float()) > _ROUNDING * saved.float().norm())
