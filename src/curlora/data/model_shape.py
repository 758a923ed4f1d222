"""Estimate a model's size from its config.json."""

from dataclasses import dataclass
from typing import Any

from curlora.config import Method
from curlora.config.schema import MIXED

BYTES_PER_WEIGHT = {"float32": 4, MIXED: 4, "bfloat16": 2, "float16": 2}
BYTES_PER_WEIGHT_IN_BLOCKS = BYTES_PER_WEIGHT | {"8bit": 1, "4bit": 0.55, "fp4": 0.55}


@dataclass(frozen=True)
class ModelShape:
    """A transformer's dimensions, for estimating its size and memory use.

    Args:
        width: The hidden size.
        layers: The number of transformer blocks.
        inner: The MLP's intermediate size.
        key_width: The output size of the key projection, and of the value projection.
        embeddings: The number of parameters in the embeddings, and in an untied output layer.
        is_gated: Whether the MLP is gated, and so has three matrices instead of two.
        experts: The number of MLPs in each block, which is 1 for a dense model.
    """

    width: int
    layers: int
    inner: int
    key_width: int
    embeddings: int
    is_gated: bool
    experts: int

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelShape | None":
        """Return the shape in a parsed config.json, or None if the width or depth is not given."""

        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        width = first("hidden_size", "n_embd", "d_model", "dim")
        heads = first("num_attention_heads")
        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if not (width and layers):
            return None
        experts = first("num_local_experts", "num_experts", "n_routed_experts") or 1
        inner = first("intermediate_size", "n_inner", "ffn_dim", "hidden_dim") or 4 * width
        tables = 1 if config.get("tie_word_embeddings", True) else 2
        return cls(
            width=width,
            layers=layers,
            inner=first("moe_intermediate_size") or inner,
            key_width=width * (first("num_key_value_heads") or heads or 1) // (heads or 1),
            embeddings=(tables * first("vocab_size") + first("n_positions")) * width,
            is_gated="rms_norm_eps" in config,
            experts=experts,
        )

    @classmethod
    def of_model(cls, config: dict[str, Any]) -> "ModelShape | None":
        """Return `from_config` of a model's text decoder, which may be one part of the model."""
        return cls.from_config(config.get("text_config") or config)

    def weight_bytes(self, dtype: str, in_blocks: str) -> float:
        """Estimate the bytes of all weights, given the blocks' own dtype or quantisation."""
        blocks = self.block_parameters * BYTES_PER_WEIGHT_IN_BLOCKS[in_blocks]
        return self.embeddings * BYTES_PER_WEIGHT[dtype] + blocks

    @property
    def block_parameters(self) -> int:
        """The estimated number of parameters in all the attention layers and MLPs."""
        attention = 2 * self.width * (self.width + self.key_width)
        mlp_matrices = 3 if self.is_gated else 2
        mlp = self.experts * mlp_matrices * self.width * self.inner
        return self.layers * (attention + mlp)

    @property
    def parameters(self) -> int:
        """The estimated number of parameters in the whole model."""
        return self.embeddings + self.block_parameters

    def trainable(self, method: Method) -> int:
        """Estimate how many parameters `method` trains, without counting any heads.

        An adapter is counted as LoRA on the query, key and value projections.
        """
        if method.spec.trains_all_weights:
            return self.parameters
        rank = method.options.get("rank", 16) if method.spec.changes_model else 0
        return int(self.layers * rank * (4 * self.width + 2 * self.key_width))

    def activations(self, checkpointing: bool) -> int:
        """Estimate how many activation values per token are kept for the backward pass.

        Args:
            checkpointing: Whether gradient checkpointing is on.
        """
        block = 14 * self.width + (3 if self.is_gated else 2) * self.inner
        return self.layers * self.width + 2 * block if checkpointing else self.layers * block


def parameter_count(config: dict[str, Any]) -> int:
    """Estimate a model's number of parameters from its parsed config.json, or return 0.

    The result is 0 if the configuration does not give the model's shape.
    """
    shape = ModelShape.of_model(config)
    return shape.parameters if shape else 0
