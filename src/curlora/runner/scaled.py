"""Open a fine-tune with its update shrunk, and with a low-rank part that can train."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.methods.adapters.low_rank import LoRA
from curlora.methods.adapters.saved import acts_in_forward, changes_base
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import seeded
from curlora.runner.external import Checkpoint
from curlora.runner.resources import RunResources
from curlora.runner.snapshots import Snapshot
from curlora.store.files import storing

UPDATE = re.compile(r"\.(lora_B|lora_embedding_A|curlora_U)\b")
"""Matches the factors that start at zero. The update is linear in them."""
_LOW_RANK = re.compile(r"\.(lora_|curlora_U)")
_RANK = 16


def is_whole(tuned: Checkpoint) -> bool:
    return not isinstance(tuned.weights, Snapshot) or tuned.weights.kind == "full"


def require_scalable(tuned: Checkpoint) -> None:
    """Raise `InputError` unless a fine-tune's update can be shrunk and trained."""
    weights, merge = tuned.weights, "Merge it into its base, and repair that model with --base."
    if isinstance(weights, ModelFiles) and "quantization_config" in weights.config:
        raise InputError(f"{tuned.title}: is quantised. Repair the model that it was made from.")
    if not isinstance(weights, Snapshot) or is_whole(tuned):
        return
    if not (config := weights.notes["peft_config"]):
        raise InputError(f"{tuned.title}: trained only heads, so the model is as it was.")
    if acts_in_forward(config):
        raise InputError(f"{tuned.title}: changes no weights, so it has no update to repair.")
    if config["peft_type"] not in ("LORA", "CURLORA"):
        raise InputError(f"{tuned.title}: is a {config['peft_type']}, not a LoRA. {merge}")
    if changes_base(config) or config.get("layer_replication"):
        raise InputError(f"{tuned.title}: also changes the model under it. {merge}")


@dataclass(frozen=True)
class Scaled:
    """Opens fine-tunes of one base model, one at a time.

    Args:
        resources: The base model.
        base_file: Where its weights are put aside, so that a whole model is shrunk towards them
            without a second model in memory.
    """

    resources: RunResources
    base_file: Path

    @contextmanager
    def open(self, tuned: Checkpoint, factor: float = 1, trains: bool = False) -> Iterator[Learner]:
        """Give base + `factor` x (tuned - base). If it `trains`, a whole model gets a LoRA."""
        if not is_whole(tuned):
            assert isinstance(tuned.weights, Snapshot)
            with self.resources.restored(tuned.weights) as learner:
                _shrink_adapter(learner, factor)
                yield learner
            return
        base = self._base_weights() if trains or factor != 1 else {}
        with self._whole(tuned) as whole, torch.no_grad():
            learner = replace(Learner.of(whole.model), heads=whole.heads)
            for name, weight in whole.model.network.requires_grad_(False).named_parameters():
                if name in base:
                    _shrink(weight, base[name], factor)
        del whole  # a stage's adapter holds a copy of the base
        if trains:
            learner.adapter = _update_as_lora(learner.model, base)
        yield learner

    @contextmanager
    def _whole(self, tuned: Checkpoint) -> Iterator[Learner]:
        resources = self.resources
        if isinstance(tuned.weights, ModelFiles):
            yield Learner.of(resources.load_model(tuned.weights, resources.tokenizer.pretrained))
        else:
            assert isinstance(tuned.weights, Snapshot)
            with resources.restored(tuned.weights) as learner:
                yield learner

    def _base_weights(self) -> dict[str, Tensor]:
        if not self.base_file.exists():
            unfinished = self.base_file.with_suffix(".unfinished")
            with storing(self.base_file):
                unfinished.parent.mkdir(parents=True, exist_ok=True)
                with unfinished.open("wb") as file:
                    torch.save(self.resources.model.network.state_dict(), file)
                unfinished.replace(self.base_file)
        weights: dict[str, Tensor] = torch.load(self.base_file, "cpu", mmap=True, weights_only=True)
        return weights


@torch.no_grad()
def _shrink_adapter(learner: Learner, factor: float) -> None:
    """Scale the low-rank update and any copies of whole layers, and let only the former train."""
    weights = dict(learner.model.network.named_parameters())
    for name, weight in weights.items():
        original = re.sub(r"\.modules_to_save\.\w+", ".original_module", name)
        if UPDATE.search(name):
            weight.mul_(factor)
        elif original != name and factor != 1:
            _shrink(weight, weights[original], factor)
        elif "lora_magnitude_vector" in name and factor != 1:
            layer = learner.model.network.get_submodule(name.partition(".lora_magnitude")[0])
            _shrink(weight, _row_norms(layer), factor)
        weight.requires_grad_(bool(_LOW_RANK.search(name)))


@torch.no_grad()
def _update_as_lora(model: LanguageModel, base: dict[str, Tensor]) -> LoRA:
    """Move the main directions of each layer's update into a new LoRA, which can then undo them."""
    rank = min(_RANK, model.width // 4)
    options = {"rank": rank, "alpha": 1.0, "target_modules": "all-linear", "init": "peft"}
    adapter = LoRA(model, options, seed=0)
    for name, layer in adapter.layers.items():
        weight = layer.get_base_layer().weight
        update = weight.float() - base[f"{name}.weight"].to(weight.device)
        with seeded(0, weight.device):
            u, s, v = torch.svd_lowrank(update.T if layer.fan_in_fan_out else update, rank)
        layer.lora_A["default"].weight.copy_(v.T)
        layer.lora_B["default"].weight.copy_(u * s)
        weight.copy_(weight.float() - layer.get_delta_weight("default"))
    return adapter


def _row_norms(layer: nn.Module) -> Tensor:
    """Return the magnitudes that DoRA starts from."""
    weight = layer.get_parameter("base_layer.weight").float()
    return weight.square().sum(0 if getattr(layer, "fan_in_fan_out", False) else 1).sqrt()


def _shrink(weight: Tensor, base: Tensor, factor: float) -> None:
    shared = tuple(map(slice, map(min, weight.shape, base.shape)))  # it may have added tokens
    start = base[shared].to(weight.device, torch.float32)
    weight[shared] = start.lerp(weight[shared].float(), factor).to(weight.dtype)
