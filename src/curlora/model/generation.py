"""Generate text: with our own loop for models that pack batches, else with Transformers'."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

import torch
from peft import PeftModel
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig

from curlora.model.continuous_batch import ATTENTION_KERNELS, ContinuousBatch, Generation
from curlora.model.language_model import LanguageModel

_COUNTING_PADDING = {"min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"}


def generate(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    stop_strings: Sequence[str] = (),
    is_sampled: bool = False,
    **decoding: Any,
) -> list[list[int]]:
    """Generate a continuation of each prompt, ignoring the model's generation_config.json.

    Args:
        model: The model that generates.
        prompts: Unpadded token ids.
        max_new_tokens: The most tokens to add to each.
        end_tokens: The tokens that end an answer.
        stop_strings: An answer also ends with the token that completes one of these.
        is_sampled: Sample each token from the full distribution, using torch's global random state.
        **decoding: Arguments for `GenerationConfig`. By default decoding is greedy.
    Returns:
        Each prompt's new tokens, up to but not including the first end token.
    """
    if model.packs and not decoding:
        batch = ContinuousBatch(model, is_sampled)
        batch.add(Generation(prompts, max_new_tokens, end_tokens, stop_strings))
        return batch.finish_one().outputs
    if is_sampled:
        decoding |= {"do_sample": True, "top_k": 0}
    config = GenerationConfig(
        **{"do_sample": False, "use_cache": True} | decoding,
        max_new_tokens=max_new_tokens,
        stop_strings=list(stop_strings) or None,
        eos_token_id=sorted(end_tokens) or None,
        pad_token_id=model.pad_token,
    )
    # Padding would come between a soft prompt and its row, or count as a part of the row.
    is_one_by_one = isinstance(model.network, PeftModel) or _COUNTING_PADDING & decoding.keys()
    batches = [[prompt] for prompt in prompts] if is_one_by_one else [prompts]
    rows = (row for batch in batches for row in _generate_padded(model, batch, config))
    return [list(takewhile(lambda token: token not in end_tokens, row)) for row in rows]


def _generate_padded(
    model: LanguageModel, prompts: Sequence[list[int]], config: GenerationConfig
) -> list[list[int]]:
    """Generate from left-padded prompts with Transformers' `generate`.

    Returns:
        Each row's new tokens, including any end token and the padding after it.
    """
    network: Any = model.network
    width = max(map(len, prompts))
    # Whatever `config` leaves unset would be taken from generation_config.json.
    original_config = network.generation_config
    network.generation_config = GenerationConfig()
    inputs = model.padded(prompts, width, "left")
    # A repetition penalty counts the padding too, so each row is padded with a token that it has.
    firsts = torch.tensor([prompt[:1] for prompt in prompts], device=model.device)
    inputs["input_ids"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), firsts)
    try:
        with model.eval_mode(), sdpa_kernel(ATTENTION_KERNELS):
            output = network.generate(**inputs, generation_config=config, tokenizer=model.tokenizer)
    finally:
        network.generation_config = original_config
    rows: list[list[int]] = output[:, width:].tolist()
    return rows
