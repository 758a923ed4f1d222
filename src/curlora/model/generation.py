"""Have a model write: by our own loop where it packs, and otherwise by Transformers'."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig

from curlora.model.key_values import KeyValues
from curlora.model.language_model import LanguageModel
from curlora.model.packing import pack, packed_arguments
from curlora.model.tensors import require_finite


def generate(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    stop_strings: Sequence[str] = (),
    is_sampled: bool = False,
    **decoding: Any,
) -> list[list[int]]:
    """Continue prompts, ignoring the model's own generation_config.json.

    Args:
        model: The model that writes.
        prompts: Unpadded token ids.
        max_new_tokens: The most tokens to add to each.
        end_tokens: The tokens that end an answer.
        stop_strings: An answer also ends with the token that completes one of these.
        is_sampled: Draw each token from the model's whole distribution, with torch's own seed.
        **decoding: Arguments for `GenerationConfig`. By default decoding is greedy.
    Returns:
        Each prompt's new tokens, up to but not including the first end token.
    """
    if model.packs and not decoding:
        tail = max((len(stop.encode()) + 1 for stop in stop_strings), default=0)

        def is_stopped(tokens: list[int]) -> bool:
            text = model.raw_tokenizer.decode(tokens[-tail:], False) if tail else ""
            return any(stop in text for stop in stop_strings)

        with model.eval_mode():
            return _write_packed(model, prompts, max_new_tokens, end_tokens, is_stopped, is_sampled)
    decoding |= {"do_sample": True, "top_k": 0} if is_sampled else {}
    config = GenerationConfig(
        **{"do_sample": False, "use_cache": True} | decoding,
        max_new_tokens=max_new_tokens,
        stop_strings=list(stop_strings) or None,
        eos_token_id=sorted(end_tokens) or None,
        pad_token_id=model.pad_token,
    )
    # Padding would come between a soft prompt and its row.
    batches = [[p] for p in prompts] if isinstance(model.network, PeftModel) else [prompts]
    rows = (row for batch in batches for row in _write_padded(model, batch, config))
    return [list(takewhile(lambda token: token not in end_tokens, row)) for row in rows]


def _write_packed(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    is_stopped: Callable[[list[int]], bool],
    is_sampled: bool,
) -> list[list[int]]:
    """Read a shared start of the prompts once, and spend nothing on a row that has ended."""
    arguments, wanted = pack(prompts, [1] * len(prompts), model.device, share=True)
    cache = KeyValues(arguments["packing"].slots, list(map(len, prompts)))
    states = model.states(arguments | {"key_values": cache})[0]
    hidden = require_finite(states[wanted.to(states.device)], "the hidden states")
    written: list[list[int]] = [[] for _ in prompts]
    writing = list(written)
    while True:
        going = []
        logits = model.logits(hidden)
        chosen = logits.softmax(1).multinomial(1)[:, 0] if is_sampled else logits.argmax(1)
        for place, token in enumerate(chosen.tolist()):
            if token not in end_tokens:
                (row := writing[place]).append(token)
                if len(row) < max_new_tokens and not is_stopped(row):
                    going.append(place)
        if not going:
            return written
        writing = [writing[place] for place in cache.advance(going)]
        tokens = torch.tensor([row[-1] for row in writing], device=model.device)
        hidden = model.states(packed_arguments(tokens, cache.positions) | {"key_values": cache})[0]


def _write_padded(
    model: LanguageModel, prompts: Sequence[list[int]], config: GenerationConfig
) -> list[list[int]]:
    network: Any = model.network
    width = max(map(len, prompts))
    # Whatever `config` leaves unset would be taken from generation_config.json.
    own, network.generation_config = network.generation_config, GenerationConfig()
    try:
        with model.eval_mode():
            output = network.generate(
                **model.padded(prompts, width, "left"),
                generation_config=config,
                tokenizer=model.tokenizer,
            )
    finally:
        network.generation_config = own
    rows: list[list[int]] = output[:, width:].tolist()
    return rows
