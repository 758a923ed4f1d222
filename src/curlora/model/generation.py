"""Generate text: with our own loop for models that pack batches, else with Transformers'."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

import torch
from peft import PeftModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from curlora.model.key_values import KVCache
from curlora.model.language_model import LanguageModel
from curlora.model.packing import pack, packed_arguments
from curlora.model.tensors import require_finite

# All but cuDNN's, which builds a plan for each new shape, and each step of generation has one.
_ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]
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
        tail = max((len(stop.encode()) + 1 for stop in stop_strings), default=0)

        def is_stopped(tokens: list[int]) -> bool:
            """Return whether the last few generated tokens contain a stop string."""
            text = model.raw_tokenizer.decode(tokens[-tail:], False) if tail else ""
            return any(stop in text for stop in stop_strings)

        with model.eval_mode(), sdpa_kernel(_ATTENTION_KERNELS):
            return _generate_packed(
                model, prompts, max_new_tokens, end_tokens, is_stopped, is_sampled
            )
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


def _generate_packed(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    is_stopped: Callable[[list[int]], bool],
    is_sampled: bool,
) -> list[list[int]]:
    """Generate with a key-value cache, starting from one packed forward pass over all prompts.

    A prefix that prompts share is computed once, and a finished row is dropped from the batch.

    Returns:
        Each prompt's new tokens, without the end token.
    """
    arguments, wanted = pack(prompts, [1] * len(prompts), model.device, share=True)
    cache = KVCache(arguments["packing"].slots, list(map(len, prompts)))
    states = model.states(arguments | {"key_values": cache})[0]
    hidden = require_finite(states[wanted.to(states.device)], "the hidden states")
    outputs: list[list[int]] = [[] for _ in prompts]
    active_outputs = list(outputs)
    while True:
        unfinished = []
        logits = model.logits(hidden)
        next_tokens = _sample(logits) if is_sampled else logits.argmax(1)
        for index, token in enumerate(next_tokens.tolist()):
            if token not in end_tokens:
                row = active_outputs[index]
                row.append(token)
                if len(row) < max_new_tokens and not is_stopped(row):
                    unfinished.append(index)
        if not unfinished:
            return outputs
        active_outputs = [active_outputs[index] for index in cache.advance(unfinished)]
        tokens = torch.tensor([row[-1] for row in active_outputs], device=model.device)
        hidden = model.states(packed_arguments(tokens, cache.positions) | {"key_values": cache})[0]


def _sample(logits: torch.Tensor) -> torch.Tensor:
    """Draw one token for each row of logits, from the whole distribution."""
    # `multinomial` draws a random number for every token in the vocabulary, which on a CPU takes
    # longer than a small model's forward pass. This draws one for each row.
    cumulative = logits.softmax(1).cumsum(1)
    drawn = torch.rand(len(logits), 1, device=logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, drawn, right=True)[:, 0].clamp(max=logits.shape[1] - 1)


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
        with model.eval_mode(), sdpa_kernel(_ATTENTION_KERNELS):
            output = network.generate(**inputs, generation_config=config, tokenizer=model.tokenizer)
    finally:
        network.generation_config = original_config
    rows: list[list[int]] = output[:, width:].tolist()
    return rows
