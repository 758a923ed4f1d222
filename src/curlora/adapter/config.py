"""The settings of a CURLoRA adapter, as saved in `adapter_config.json`."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, get_args

from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

Sampling = Literal["inverted", "uniform", "norm"]


class MethodType(StrEnum):
    """Stands in for a member of `peft.PeftType`, which cannot be extended."""

    CURLORA = "CURLORA"


@dataclass(kw_only=True)
class CURLoRAConfig(PeftConfig):
    """Settings for y = W x + alpha * C U R x, where only U (r x r) trains.

    Args:
        r: How many columns (C) and rows (R) are drawn from each weight.
        alpha: Multiplies the update directly. It is not divided by `r`.
        target_modules: A list of module names, a regular expression, or "all-linear". By default
            the query, key and value projections.
        seed: With a layer's name and weight, decides what is drawn from it.
        sampling: With p a column's or row's share of the squared norm of W, draw in proportion to
            1 / p ("inverted"), to p ("norm", as classical CUR does), or evenly ("uniform").
        smoothing: Added to p first. The paper's code uses 0.001.
        replacement: Whether a column or row can be drawn twice, as in the paper's code.

    The other settings mean what they do in `peft.LoraConfig`.
    """

    r: int = 16
    alpha: float = 1.0
    target_modules: list[str] | set[str] | str | None = None
    seed: int = 0
    sampling: Sampling = "inverted"
    smoothing: float = 0.0
    replacement: bool = False
    exclude_modules: list[str] | set[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self.peft_type = MethodType.CURLORA
        self._check_values()
        self._check_combinations()
        if isinstance(self.target_modules, list | tuple):
            self.target_modules = set(self.target_modules)
        if isinstance(self.exclude_modules, list | tuple):
            self.exclude_modules = set(self.exclude_modules)

    def _check_values(self) -> None:
        self._require("r", type(self.r) is int and self.r >= 1, "a whole number, 1 or more")
        self._require("alpha", _is_finite(self.alpha) and self.alpha > 0, "a number above 0")
        self._require(
            "seed", type(self.seed) is int and self.seed >= 0, "a whole number, 0 or more"
        )
        self._require(
            "sampling", self.sampling in get_args(Sampling), f"one of {get_args(Sampling)}"
        )
        self._require(
            "smoothing", _is_finite(self.smoothing) and self.smoothing >= 0, "a number, 0 or more"
        )
        self._require("replacement", isinstance(self.replacement, bool), "True or False")
        self._require(
            "target_modules",
            self.target_modules is None or _names_modules(self.target_modules),
            'a list of module names, a regular expression, "all-linear" or None',
        )
        self._require(
            "modules_to_save", not isinstance(self.modules_to_save, str), "a list of module names"
        )

    def _check_combinations(self) -> None:
        self._require(
            "smoothing",
            self.sampling != "uniform" or self.smoothing == 0,
            "0, because it has no effect on uniform sampling",
        )
        self._require(
            "layers_pattern",
            not self.layers_pattern or self.layers_to_transform is not None,
            "None, because it has no effect without `layers_to_transform`",
        )

    def _require(self, setting: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(
                f"CURLoRAConfig: `{setting}` is {getattr(self, setting)!r}. Set it to {wanted}."
            )


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _names_modules(value: object) -> bool:
    if not isinstance(value, str | list | set | tuple):
        return False
    return len(value) > 0 and all(isinstance(name, str) and name for name in value)


_USUAL_NAMES = {
    *("q_proj", "k_proj", "v_proj"),  # Llama, Mistral, Qwen, Gemma, Phi, OPT, BART
    *("query", "key", "value"),  # BERT, RoBERTa
    *("q", "k", "v"),  # T5, MPNet
    *("q_lin", "k_lin", "v_lin"),  # DistilBERT
    *("query_proj", "key_proj", "value_proj"),  # DeBERTa-v2
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # DeepSeek's latent attention
    *("c_attn", "q_attn"),  # GPT-2: fused, and the query of its cross-attention
    "query_key_value",  # GPT-NeoX, Falcon, BLOOM
    "qkv_proj",  # Phi-3
    "Wqkv",  # ModernBERT, MPT
    "qkv",  # many vision encoders
}


def default_targets(model: nn.Module) -> list[str]:
    """The names of the query, key and value projections, as `target_modules` takes them."""
    names = [
        path.rpartition(".")[2] for path, module in model.named_modules() if _is_linear(module)
    ]
    linear_names = list(dict.fromkeys(names))
    targets = [name for name in linear_names if name in _USUAL_NAMES]
    if not targets:
        raise ValueError(
            f"{type(model).__name__} has no query, key or value projection under a usual name. "
            f"Set `target_modules` to some of its linear layers: {linear_names}."
        )
    return targets


def _is_linear(module: nn.Module) -> bool:
    """Whether this is a linear layer: plain, GPT-2's transposed kind, or either in an adapter."""
    if isinstance(module, BaseTunerLayer):
        module = module.get_base_layer()
    return isinstance(module, nn.Linear | Conv1D)
