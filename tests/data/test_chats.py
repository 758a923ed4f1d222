"""Every layout of chat data gives the same whole messages. The rows are model-written."""

import json

import pandas as pd
import pytest

from curlora import InputError
from tests.data.helpers import read_task
from tests.support import write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Hi?"}
SAID = {"role": "assistant", "content": "Hello."}
AGAIN = {"role": "user", "content": "Sum\n\n1 2"}
LAST = {"role": "assistant", "content": "3"}
CHAT = [SYSTEM, ASKED, SAID, AGAIN, LAST]
CALL = {"name": "add", "arguments": {"a": 1}}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}


def read(rows, messages="m", **settings):
    return read_task(rows, format="generation", messages=messages, **settings)


def whole(example):
    return [*example.messages(example.texts), example.reply(example.label)]


def sharegpt(chat):
    authors = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": authors[turn["role"]], "value": turn["content"]} for turn in chat]


def in_parts(chat):
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]


ALPACA = {"instruction": "Sum", "input": "1 2", "output": "3", "system": "Be brief."}
LAYOUTS = {
    "messages": ({"m": CHAT}, "m"),
    "text parts": ({"m": in_parts(CHAT)}, "m"),
    "sharegpt": ({"m": sharegpt(CHAT)}, "m"),
    "system column": ({"m": CHAT[1:], "system": "Be brief."}, "m"),
    "prompt and completion": ({"p": CHAT[:-1], "c": [LAST]}, ["p", "c"]),
    "completion as text": ({"p": CHAT[:-1], "c": "3"}, ["p", "c"]),
    "chosen repeats the prompt": ({"p": CHAT[:-1], "c": CHAT[1:]}, ["p", "c"]),
    "alpaca": (
        ALPACA | {"history": [["Hi?", "Hello."]]},
        ["system", "history", "instruction", "input", "output"],
    ),
}


@pytest.mark.parametrize("saved_as", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_whole_chat_however_it_is_saved(layout, saved_as, tmp_path):
    row, columns = LAYOUTS[layout]
    path, frame = tmp_path / f"a.{saved_as}", pd.DataFrame([row, row])
    if saved_as == "jsonl":
        write_rows(path, [row, row])
    else:
        getattr(frame, f"to_{saved_as}")(path)
    assert [whole(example) for example in read(path, columns).train.examples] == [CHAT, CHAT]


def test_every_reply_is_trained_on_request_and_the_default_says_what_it_leaves():
    last, every = read([{"m": CHAT}]), read([{"m": CHAT}], replies="all")
    assert [row.label for row in last.train.examples] == ["3"]
    assert "1 earlier replies are context" in last.notices[0]
    assert [whole(row) for row in every.train.examples] == [CHAT[:3], CHAT]
    assert len({row.group for row in every.eval.examples} - {None}) == 1


def test_the_replies_of_one_chat_are_held_out_together():
    rows = [{"m": [ASKED | {"content": str(n)}, SAID, AGAIN, LAST]} for n in range(10)]
    data = read(rows, replies="all", eval=None)
    trained, scored = ({row.texts[0] for row in s.examples} for s in (data.train, data.eval))
    assert (len(data.train), len(data.eval), trained & scored) == (16, 4, set())


@pytest.mark.parametrize("replies", ["last", "all"])
def test_a_turn_with_weight_0_is_only_ever_context(replies):
    muted = {"weight": 0}
    rows = [
        {"m": [ASKED, SAID | {"weight": 1}, AGAIN, LAST | muted]},
        {"m": [ASKED, SAID | muted, AGAIN, LAST]},
        {"m": [ASKED, SAID | muted]},
    ]
    data = read(rows, replies=replies)
    assert [whole(row) for row in data.eval.examples] == [CHAT[1:3], CHAT[1:]]
    assert "row 3: skipped for having only replies with `weight: 0`" in data.notices[0]


@pytest.mark.parametrize(
    "calling",
    [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"a": 1}'}},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
@pytest.mark.parametrize(
    "tools", [[SCHEMA], json.dumps([{"type": "function", "function": SCHEMA}])]
)
def test_tools_calls_and_results_are_kept(calling, tools):
    chat = [ASKED, calling, {"role": "tool", "content": "1"}, LAST | {"reasoning_content": "Hm."}]
    call, answer = read([{"m": chat, "tools": tools}], replies="all").train.examples
    made = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": CALL}],
    }
    assert (json.loads(call.label), call.reply(call.label)) == ([CALL], made)
    assert whole(answer) == [ASKED, made, *chat[2:]]
    assert answer.tools == [{"type": "function", "function": SCHEMA}]


@pytest.mark.parametrize("kind", ["image_url", "image", "input_audio"])
def test_a_part_that_is_not_text_is_refused_by_name(kind):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": kind}]}, SAID]
    with pytest.raises(InputError, match=f'row 2: .* "{kind}", and only text is read'):
        read([{"m": CHAT}, {"m": chat}])


def test_an_unanswerable_question_is_kept():
    rows = [{"text": str(n), "answer": {"text": text}} for n, text in enumerate([["a"], []])]
    data = read_task(rows, format="generation")
    assert [row.answers for row in data.eval.examples] == [("a",), ("",)]
    assert "the right reply is to give none" in data.notices[0]
