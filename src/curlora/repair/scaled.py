"""Load a fine-tune with its update scaled down, and with low-rank weights that can be trained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curlora.checkpoints.finding import BASE_TITLE, Checkpoint
from curlora.checkpoints.peft_adapter import PeftAdapter, dense_weight
from curlora.checkpoints.saved_adapter import acts_in_forward, changes_base
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.snapshots import Snapshot
from curlora.config import TrainingConfig
from curlora.data.examples import TaskData
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, rounded_at_random, seeded
from curlora.store.files import storing
from curlora.tasks.base import Task

UPDATE = re.compile(r"\.(lora_B|lora_embedding_A|curlora_U)\b")
"""Matches the factors that start at zero. The update is linear in them."""
_LOW_RANK = re.compile(r"\.(lora_|curlora_U)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.\w+)")
_RANK = 16


def is_whole(tuned: Checkpoint) -> bool:
    """Return whether a fine-tune holds a full model's weights, and not an adapter."""
    return not isinstance(tuned.weights, Snapshot) or tuned.weights.kind == "full"


def require_scalable(tuned: Checkpoint, base: ModelFiles) -> None:
    """Raise `InputError` unless a fine-tune's update can be scaled and trained.

    That takes a LoRA or CURLoRA that leaves `base` as it is, or else a full model of which neither
    it nor `base` is quantised.
    """
    weights = tuned.weights
    merge = "Merge it into its base, and repair that model with --base."
    if isinstance(weights, ModelFiles) and weights.saved_quantisation:
        raise InputError(f"{tuned.title}: is quantised. Repair the model that it was made from.")
    if is_whole(tuned) and base.stays_quantised:
        raise InputError(
            f"{base.settings.name}: is quantised, so the update of {tuned.title} cannot be worked "
            "out from it. Give the model that it was made from as --base."
        )
    if not isinstance(weights, Snapshot) or is_whole(tuned):
        return
    config = weights.notes["peft_config"]
    if not config:
        raise InputError(f"{tuned.title}: trained only heads, so the model is as it was.")
    if acts_in_forward(config):
        raise InputError(f"{tuned.title}: changes no weights, so it has no update to repair.")
    if config["peft_type"] not in ("LORA", "CURLORA"):
        raise InputError(f"{tuned.title}: is a {config['peft_type']}, not a LoRA. {merge}")
    if changes_base(config) or config.get("layer_replication"):
        raise InputError(f"{tuned.title}: also changes the model under it. {merge}")


@dataclass(frozen=True)
class Scaled:
    """Loads fine-tunes of one base model, one at a time, with their update scaled by a factor.

    Args:
        resources: The base model.
        base_file: Where the base model's weights are saved, so that a full fine-tune can be
            interpolated towards them without a second model in memory.
    """

    resources: SharedBase
    base_file: Path

    def base(self) -> Learner:
        """Return the base model."""
        return replace(Learner.of(self.resources.model), title=BASE_TITLE)

    def task(self, data: TaskData, training: TrainingConfig) -> Task:
        """Return the task that encodes and scores `data` for these models."""
        task: Task = data.task.spec.load()(data, training, self.resources.tokenizer)
        return task

    @contextmanager
    def open(self, tuned: Checkpoint, factor: float = 1, trains: bool = False) -> Iterator[Learner]:
        """Yield the model whose weights are base + `factor` x (tuned - base).

        Args:
            tuned: The fine-tune.
            factor: Multiplies its update. 1 gives the fine-tune unchanged.
            trains: Whether the model will be trained. A full model then gets a LoRA to train.
        """
        if not is_whole(tuned):
            assert isinstance(tuned.weights, Snapshot)
            weights = self.resources.model.network.named_parameters(remove_duplicate=False)
            base = {name: weight.data for name, weight in weights}
            with self.resources.restored(tuned.weights) as learner:
                _shrink_adapter(learner.model.network, base, factor)
                yield learner
            return
        base = self._base_weights() if trains or factor != 1 else {}
        with self._load_full_model(tuned) as whole, torch.no_grad():
            learner = replace(Learner.of(whole.model), heads=whole.heads)
            for name, weight in whole.model.network.requires_grad_(False).named_parameters():
                if name in base:
                    _shrink(weight, base[name], factor)
        del whole  # a stage's adapter holds a copy of the base
        if trains:
            learner.adapter = _UpdateAsLoRA(learner.model, {"base": base}, seed=0)
        yield learner

    @contextmanager
    def _load_full_model(self, tuned: Checkpoint) -> Iterator[Learner]:
        """Yield a full fine-tune, loaded from a model's files or from a run's stage."""
        resources = self.resources
        if isinstance(tuned.weights, ModelFiles):
            yield Learner.of(resources.load_model(tuned.weights, resources.tokenizer.pretrained))
        else:
            assert isinstance(tuned.weights, Snapshot)
            with resources.restored(tuned.weights) as learner:
                yield learner

    def _base_weights(self) -> Tensors:
        """Return the base model's weights, memory-mapped from `base_file`, written if missing."""
        if not self.base_file.exists():
            unfinished = self.base_file.with_suffix(".unfinished")
            with storing(self.base_file):
                unfinished.parent.mkdir(parents=True, exist_ok=True)
                with unfinished.open("wb") as file:
                    torch.save(self.resources.model.network.state_dict(), file)
                unfinished.replace(self.base_file)
        weights: Tensors = torch.load(self.base_file, "cpu", mmap=True, weights_only=True)
        return weights


@torch.no_grad()
def _shrink_adapter(network: nn.Module, base: Tensors, factor: float) -> None:
    """Scale an adapter's update by `factor` in place, and freeze all but its low-rank weights.

    Other weights that the adapter trained (copies of base layers, DoRA magnitudes, token
    embeddings) are interpolated towards their values in `base`.
    """
    for name, weight in network.named_parameters():
        weight.requires_grad_(bool(_LOW_RANK.search(name)))
        if factor == 1:
            continue
        layer, _, part = name.rpartition(".")[0].rpartition(".")
        original = base.get(_WRAPPERS.sub("", name))
        if UPDATE.search(name):
            weight.mul_(factor)
        elif original is not None and original.data_ptr() != weight.data_ptr():
            _shrink(weight, original, factor)
        elif ".lora_magnitude_vector." in name:
            _shrink(weight, _row_norms(network.get_submodule(layer.rpartition(".")[0])), factor)
        elif part == "trainable_tokens_delta":
            rows = base[_WRAPPERS.sub("", f"{layer}.weight")]
            tokens: Any = network.get_submodule(layer).token_indices
            for embedding, token in zip(weight, tokens["default"], strict=True):
                if token < len(rows):
                    _shrink(embedding, rows[token], factor)


class _UpdateAsLoRA(PeftAdapter):
    """A new LoRA on a full fine-tune, initialised by truncated SVD of each linear layer's update.

    The part that moves into the LoRA is subtracted from the layer, so the outputs stay the same.
    `options["base"]` holds the base model's weights.
    """

    def config(self) -> PeftConfig:
        """Return a LoRA config for every linear layer that fits the rank, except the output one."""
        network = self.model.network
        rank = min(_RANK, self.model.width // 4)
        layers = [
            name
            for name, layer in network.named_modules()
            if type(layer) in (nn.Linear, Conv1D)
            and layer is not network.get_output_embeddings()
            and min(layer.get_parameter("weight").shape) >= rank
        ]
        is_conv = any(isinstance(layer, Conv1D) for layer in network.modules())
        return LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, fan_in_fan_out=is_conv)

    @torch.no_grad()
    def _initialise(self, name: str) -> None:
        """Move the top singular directions of each layer's update into the LoRA called `name`."""
        for path, layer in self.layers.items():
            weight = layer.get_base_layer().weight
            rank = layer.r[name]
            update = weight.float() - self.options["base"][f"{path}.weight"].to(weight.device)
            with seeded(0, weight.device):
                u, s, v = torch.svd_lowrank(update.T if layer.fan_in_fan_out else update, rank)
            # The factors share one learning rate, so they get equal sizes.
            layer.lora_A[name].weight.copy_((v * s.sqrt()).T)
            layer.lora_B[name].weight.copy_(u * s.sqrt())
            weight.copy_(weight.float() - layer.get_delta_weight(name))


def _row_norms(layer: nn.Module) -> Tensor:
    """Return the L2 norm of each output row of the base weight: DoRA's initial magnitudes."""
    weight = dense_weight(layer.get_submodule("base_layer")).float()
    return weight.square().sum(0 if getattr(layer, "fan_in_fan_out", False) else 1).sqrt()


def _shrink(weight: Tensor, base: Tensor, factor: float) -> None:
    """Set `weight` to base + `factor` x (weight - base) in place, where the two shapes overlap."""
    # The shapes differ if the fine-tune added tokens.
    shared = tuple(slice(min(sizes)) for sizes in zip(weight.shape, base.shape, strict=False))
    start = base[shared].to(weight.device, torch.float32)
    scaled = start.lerp(weight[shared].float(), factor)
    weight[shared] = rounded_at_random(scaled, weight.dtype, seed=0)
