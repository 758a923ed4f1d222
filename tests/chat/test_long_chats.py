"""A chat that is too long loses its oldest turns. Transformers renders what should be left."""

import json

import pytest

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts
from curlora.config import TrainingConfig
from curlora.findings.rows import describe_cut_rows
from curlora.store.folder import RunFolder
from tests.data.helpers import read_task
from tests.support import TEMPLATE, run, save_tiny_model, tiny_tokenizer, write_rows

SYSTEM = {"role": "system", "content": "Be brief."}


def exchanges(count):
    turns = (
        (("user", f"the cat {n} " + "saw " * (n % 7) + "?"), ("assistant", f"a dog {n}"))
        for n in range(count)
    )
    return [{"role": role, "content": text} for pair in turns for role, text in pair]


def last_row(messages, limit, **settings):
    pretrained = tiny_tokenizer()
    pretrained.chat_template = TEMPLATE
    data = read_task([{"m": messages}], format="generation", messages="m", **settings)
    prompts = Prompts(data, TrainingConfig(max_length=limit), ModelTokenizer(pretrained))
    return prompts, data.train.examples[-1], pretrained


@pytest.mark.parametrize("cut_answers", [False, True])
@pytest.mark.parametrize("limit", [90, 200, 333, 1000])
def test_the_system_prompt_and_as_many_of_the_latest_exchanges_as_fit_are_kept(limit, cut_answers):
    chat = exchanges(100)
    prompts, row, pretrained = last_row([SYSTEM, *chat], limit, cut_answers=cut_answers)
    endings = ([SYSTEM, *chat[start:]] for start in range(0, 200, 2))
    rendered = (pretrained.apply_chat_template(each)["input_ids"] for each in endings)
    expected = next(tokens for tokens in rendered if len(tokens) <= limit)
    tokens, _, is_cut = prompts.with_reply(row)
    assert tokens == expected and is_cut
    request = prompts.request(row)
    assert request.messages[0] == SYSTEM and request.messages[-1] == chat[-2]
    assert request.tokens == prompts.question(row)


def test_an_agent_keeps_its_request_and_its_latest_calls_with_their_results():
    chat = [{"role": "user", "content": "Tidy up."}]
    for number in range(30):
        call = {"type": "function", "function": {"name": f"step{number}", "arguments": {}}}
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        chat.append({"role": "tool", "content": f"result{number}"})
    prompts, row, pretrained = last_row([*chat, {"role": "assistant", "content": "Done."}], 300)
    text = pretrained.decode(prompts.question(row))
    assert text.startswith("user: Tidy up.<eos>assistant: ")
    kept = [[n for n in range(30) if form.format(n) in text] for form in ('p{}"', "result{}<")]
    assert kept[0] == kept[1] and 1 < len(kept[0]) < 30 and kept[0][-1] == 29


def test_the_rows_that_lose_turns_are_counted():
    prompts, _, pretrained = last_row(exchanges(10), 150)
    rows = [{"m": exchanges(n)} for n in range(1, 11)]
    data = read_task(rows, format="generation", messages="m")
    lengths = (len(pretrained.apply_chat_template(exchanges(n))["input_ids"]) for n in range(1, 11))
    long = sum(length > 150 for length in lengths)
    said = describe_cut_rows(data, prompts.training, prompts.tokenizer)
    assert f"{long} of 10 training rows" in said and "dropping their oldest turns" in said


def test_a_folder_that_cut_every_turn_goes_on_doing_so(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "llama")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    file = str(write_rows(tmp_path / "chats.jsonl", [{"messages": exchanges(3)}]))
    task = {"name": "t", "format": "generation", "messages": "messages", "eval": file}
    experiment = {"model": str(model), "methods": ["frozen"], "perplexity": None}
    experiment |= {"tasks": [task | {"train": file}], "training": {"max_length": 90}}
    out = RunFolder(tmp_path / "out")
    run(experiment, out.path)
    assert out.require_manifest().tasks[0].drops_turns
    file = out.path / "manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["tasks"][0]["drops_turns"], manifest["checksum"]
    file.write_text(json.dumps(manifest))
    monkeypatch.setattr("curlora.chat.prompts.without_oldest_turns", None)
    run(experiment | {"seeds": [0, 1]}, out.path)
    assert not out.require_manifest().tasks[0].drops_turns
