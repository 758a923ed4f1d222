"""The first exchange of each of a trainer's rows, read back from its tokens."""

from types import SimpleNamespace

import pytest

from curlora.callbacks.training_turns import training_turns

FAMILIES = {
    "ChatML": ("", "<|im_start|>{}\n{}<|im_end|>\n", "assistant"),
    "Llama 3": (
        "<|begin_of_text|>",
        "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>",
        "assistant",
    ),
    "Gemma": ("<bos>", "<start_of_turn>{}\n{}<end_of_turn>\n", "model"),
}


def read(text):
    by_character = SimpleNamespace(decode=lambda tokens, **_: "".join(map(chr, tokens)))
    found = training_turns([{"input_ids": [*map(ord, text)]}], SimpleNamespace(raw=by_character))
    return [(turn.request, turn.answer) for turn in found]


@pytest.mark.parametrize("family", FAMILIES)
def test_what_surrounds_the_first_exchange_does_not_change_it(family):
    start, turn, model = FAMILIES[family]
    exchange = turn.format("user", "Rate it.") + turn.format(model, "4/5")
    rows = {
        "alone": start + exchange,
        "packed": (start + exchange) * 3,
        "cut short": start + exchange + turn.format("user", "And this one, please?")[:-20],
        "greeted": start + turn.format(model, "Hello!") + exchange,
    }
    rows["instructed"] = start + turn.format("system", "S") + rows["greeted"].removeprefix(start)
    assert {name: read(text) for name, text in rows.items()} == {
        name: [("Rate it.", "4/5")] for name in rows
    }
    assert read(start + turn.format("user", "Rate it.")) == []
