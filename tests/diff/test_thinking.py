"""Models that think: fine-tunes for reasoning, and bases whose template does not show thinking."""

from functools import partial
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import curlora
from curlora.store.folder import RunFolder
from curlora.tasks import generation
from curlora.training import teacher_targets
from tests.fine_tunes import UNSEEN, chats, fit, nudged, save_chat_model
from tests.support import write_rows
from tests.training.test_crossed import THINKING

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Enough(Exception):
    pass


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def task_file(folder, reasoning):
    rows = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": said} | reasoning]
        for asked, said in chats(40)
    ]
    return write_rows(folder / "mood.jsonl", [{"messages": row} for row in rows])


def first_request(module, base, monkeypatch, command):
    """Return the end of the first prompt that `module` generates for, and the room to reply."""
    seen = []

    def note(model, prompts, max_new_tokens, *_, **__):
        seen.extend([AutoTokenizer.from_pretrained(base).decode(prompts[0]), max_new_tokens])
        raise Enough

    monkeypatch.setattr(module, "generate", note)
    with pytest.raises(Enough):
        command()
    return seen[0].rpartition("assistant: ")[2], seen[1]


@pytest.mark.parametrize(
    ("reasoning", "arguments", "thinks"),
    [
        ({"reasoning_content": "z" * 150}, {}, True),
        ({"reasoning_content": "z" * 150}, {"enable_thinking": False}, False),
        ({}, {}, False),
        ({}, {"enable_thinking": True}, True),
        ({"reasoning_content": "z" * 150, "content": "a long answer " * 12}, {}, True),
    ],
)
@pytest.mark.parametrize("command", ["diff", "repair"])
def test_a_task_with_reasoning_is_asked_and_taught_with_thinking_on(
    base, tmp_path, monkeypatch, reasoning, arguments, thinks, command
):
    adapter = nudged(base, tmp_path / "adapter", LoraConfig(target_modules="all-linear"), 0.3)
    options = {"tasks": task_file(tmp_path, reasoning), "out": tmp_path / "out", "progress": False}
    options |= {"chat_template_kwargs": arguments}
    if command == "diff":
        options["metric"] = "f1"  # or a long answer would not be generated
    module = generation if command == "diff" else teacher_targets
    run = getattr(curlora, command)
    ending, room = first_request(module, base, monkeypatch, lambda: run(adapter, **options))
    assert ending == ("" if thinks else "<think></think>")
    assert (room > 150) == thinks


def test_reasoning_in_the_training_file_alone_turns_thinking_on(base, tmp_path, monkeypatch):
    adapter = nudged(base, tmp_path / "adapter", LoraConfig(target_modules="all-linear"), 0.3)
    train = task_file(tmp_path, {"reasoning_content": "hm"}).rename(tmp_path / "a-train.jsonl")
    test = task_file(tmp_path, {}).rename(tmp_path / "a-test.jsonl")
    command = partial(curlora.diff, adapter, tasks=[train, test], out=tmp_path / "out")
    ending, room = first_request(generation, base, monkeypatch, command)
    assert ending == "" and room >= 512


def test_a_model_that_thinks_unasked_has_its_thought_closed_and_checked(tmp_path):
    base = save_chat_model(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompts = [*UNSEEN, *(f"What is {a} + {b}?" for a in range(2, 12) for b in range(2, 9))]
    replies = ["<think>\n\n</think>\n\nthe cat", *["<think>\nhm hm hm hm hm hm hm hm hm hm"] * 3]
    pairs = [(prompt, reply) for prompt in prompts for reply in replies]
    model = fit(AutoModelForCausalLM.from_pretrained(base), tokenizer, pairs, 150, 1e-2)
    model.save_pretrained(base)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=32))
    fit(model, tokenizer, [(prompt, "the dog") for prompt in prompts], 40, 1e-2)
    model.save_pretrained(tmp_path / "adapter")
    Path(tmp_path, "prompts.txt").write_text("\n".join(UNSEEN))
    options = {"prompts": tmp_path / "prompts.txt", "limit": 16, "progress": False}
    found = curlora.diff(tmp_path / "adapter", out=tmp_path / "out", **options)
    [run] = RunFolder(found.folder).read().runs
    assert set(run.initial.drift["prompts"].answer) == {"the cat"}
    scores = [stage.predictions["thinking"].scores.mean() for stage in (run.initial, *run.stages)]
    assert scores == [1, 0]
