"""Read the chats that a Trainer trains on back from its tokens, which every trainer has."""

from collections.abc import Mapping, Sized
from itertools import compress, repeat
from typing import Any

import torch

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.data.cells import CellError
from curlora.data.examples import Example, spread
from curlora.data.templated import parse_templated, up_to_first_reply
from curlora.training.crossed import MOST_TURNS, Turn

_TOKEN_COLUMNS = (("input_ids",), ("prompt_ids", "chosen_ids"))  # the second is TRL's DPO


def training_turns(dataset: Any, tokenizer: ModelTokenizer) -> list[Turn]:
    """Return the first exchange of some of a dataset's rows. Rows that hold no chat give none.

    Args:
        dataset: A trainer's `train_dataset`. A stream is not read, as that might use it up.
        tokenizer: The model's.
    """
    if not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset):
        return []
    rows: Any = dataset
    turns = []
    for index in spread(range(len(rows)), MOST_TURNS):
        text = tokenizer.raw.decode(_tokens(rows[index]), skip_special_tokens=False)
        try:
            messages = parse_templated(up_to_first_reply(text))
        except CellError:
            continue
        roles = [message["role"] for message in messages]
        if roles[-2:] == ["user", "assistant"]:
            prompt = Example.of_chat(str(index), messages[:-1], (), f"training row {index}")
            turns.append(Turn(prompt, messages[-1]["content"]))
    return turns


def _tokens(row: Any) -> list[int]:
    """Return a row's token ids without padding, or none if only its batch is tokenized."""
    for columns in _TOKEN_COLUMNS:
        if isinstance(row, Mapping) and all(column in row for column in columns):
            tokens = [int(token) for column in columns for token in row[column]]
            return list(compress(tokens, row.get("attention_mask", repeat(1))))
    return []
