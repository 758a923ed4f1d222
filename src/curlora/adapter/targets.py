"""Find a model's query, key and value projections."""

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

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
