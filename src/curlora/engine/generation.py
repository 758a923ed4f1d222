"""Continue prompts, with the model's own attention and none of its own decoding habits."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

from transformers import GenerationConfig

from curlora.engine.language_model import LanguageModel


def generate(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    **decoding: Any,
) -> list[list[int]]:
    """Each prompt's new tokens before the first of `end_tokens`; greedy, but for `decoding`."""
    width = max(map(len, prompts))
    config = GenerationConfig(
        **{"do_sample": False, "use_cache": True} | decoding,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(end_tokens) or None,
        pad_token_id=model.pad_token,
    )
    network: Any = model.network
    # Whatever `config` leaves unset would be taken from generation_config.json.
    own, network.generation_config = network.generation_config, GenerationConfig()
    try:
        with model.scoring():
            output = network.generate(
                **model.padded(prompts, width, "left"),
                generation_config=config,
                tokenizer=model.tokenizer,
            )
    finally:
        network.generation_config = own
    rows = output[:, width:].tolist()
    return [list(takewhile(lambda token: token not in end_tokens, row)) for row in rows]
