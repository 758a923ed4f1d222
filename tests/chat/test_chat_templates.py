"""Under every chat template that TRL ships, a model that gives the right reply scores 1.

The model is scripted: it writes what Transformers itself renders after the prompt.
"""

import re
from contextlib import nullcontext
from datetime import datetime
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from transformers.utils import chat_template_utils

from curlora import InputError
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts
from curlora.config import TrainingConfig
from curlora.data.tool_calls import find_calls
from curlora.diff.choosing import SuiteBuilder
from curlora.diff.measure import measure
from curlora.diff.suite import Suite
from curlora.targets.local import LocalTarget
from curlora.tasks import generation
from curlora.tasks.generation import GenerationTask
from curlora.tasks.label_words import LabelWordsTask
from tests.data.helpers import read_task
from tests.support import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?INST\]|</s>"
)
THE_DAY = datetime(2024, 7, 26)
ASKED = {"role": "user", "content": "Where is the kettle?"}
TOOL = {
    "type": "function",
    "function": {
        "name": "locate",
        "description": "Find a thing.",
        "parameters": {
            "type": "object",
            "properties": {
                "item": {"type": "string", "description": "What."},
                "floor": {"type": "integer", "description": "Where."},
            },
            "required": ["item"],
        },
    },
}
CALL = {"name": "locate", "arguments": {"item": "red kettle", "floor": 2}}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


class Parrot:
    """A chat template with its tokenizer, and a model that knows one reply."""

    def __init__(self, source, **arguments):
        self.pretrained = pretrained = tiny_tokenizer()
        pretrained.add_special_tokens({"extra_special_tokens": sorted({*SPECIAL.findall(source)})})
        pretrained.chat_template, self.arguments = source, arguments
        self.tokenizer = ModelTokenizer(pretrained, template_arguments=arguments)

    def render(self, messages, **options):
        options |= self.arguments | {"tokenize": False}
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        for form in (messages, parts):
            try:
                text = self.pretrained.apply_chat_template(form, **options)
            except Exception:
                continue
            if ASKED["content"] in text:
                return text
        raise AssertionError("Transformers cannot render it")

    def knows(self, answer):
        self.prompt = self.render([ASKED], add_generation_prompt=True)
        whole = self.render([ASKED, said(answer)])
        if whole.startswith(self.prompt):
            self.writes = whole.removeprefix(self.prompt)
        else:  # the prompt opens a thought, or has an empty one, which a finished turn leaves out
            rest = whole[whole.rindex(answer) :]
            self.writes = "</think>" * self.prompt.rstrip().endswith("<think>") + rest
        if self.prompt.rstrip().endswith("<think>") and "</think>" not in self.writes:
            self.writes = "</think>" + self.writes

    def generate(self, model, prompts, limit, ends, **decoding):
        assert [self.pretrained.decode(prompt) for prompt in prompts] == [self.prompt]
        has_end = any(token in self.writes[-30:] for token in self.pretrained.all_special_tokens)
        text = self.writes + ("user goes on" if has_end else "<eos>")
        tokens = self.pretrained.encode(text, add_special_tokens=False)[:limit]
        return [list(takewhile(lambda token: token not in ends, tokens))]

    def log_likelihoods(self, learner, rows):
        """Give 0 to a row that is what the model would write, and -9 to any other."""
        known = self.prompt + self.writes
        texts = [self.pretrained.decode(row.tokens) for row in rows]
        return torch.tensor([0.0 if known.startswith(text) else -9.0 for text in texts])

    def score(self, kind, rows, monkeypatch, **settings):
        data = read_task(rows, watch=True, **settings)
        task = kind(data, TrainingConfig(max_length=9000), self.tokenizer)
        monkeypatch.setattr(generation, "generate", self.generate)
        task.log_likelihoods = self.log_likelihoods
        learner = SimpleNamespace(language_model=SimpleNamespace(device=torch.device("cpu")))
        return task.predict(learner, data.eval)

    def trained_on(self, messages, **row):
        """Return the prompt and the reply of a chat, as the model is trained on them."""
        data = read_task([{"m": messages, **row}], format="generation", messages="m")
        prompts = Prompts(data, TrainingConfig(max_length=9000), self.tokenizer)
        tokens, count, _ = prompts.with_reply(data.train.examples[0])
        return self.pretrained.decode(tokens[:-count]), self.pretrained.decode(tokens[-count:])


@pytest.fixture(autouse=True)
def _on_the_day_that_the_product_gives(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: THE_DAY))


def parrot(name, **arguments):
    return Parrot((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), **arguments)


def test_trl_ships_the_templates_that_went_wrong():
    assert {"qwen3", "gptoss", "llama3_1", "gemma3"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_the_right_reply_scores_one(name, monkeypatch):
    model = parrot(name)
    model.knows("shed")
    chat = [{"m": [ASKED, said("shed")]}]
    written = {"format": "generation", "messages": "m", "metric": "exact_match"}
    found = model.score(GenerationTask, chat, monkeypatch, **written)
    assert (found.predictions, found.scores.tolist()) == (["shed"], [1.0])
    assert found.measures["cut_short"].tolist() == [0.0]

    words = {"format": "label_words", "chat": True, "classes": ["attic", "shed", "yard"]}
    row = [{"text": ASKED["content"], "label": "shed"}]
    found = model.score(LabelWordsTask, row, monkeypatch, **words)
    assert (found.scores.tolist(), found.measures["log_likelihood"].tolist()) == ([1.0], [0.0])

    prompt, reply = model.trained_on(chat[0]["m"])
    assert "shed" in reply
    assert (model.prompt + model.writes).startswith(prompt + reply.removesuffix("<eos>"))


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_a_call_that_is_written_as_it_was_trained_scores_one(name, monkeypatch):
    model = parrot(name)
    chat = [ASKED, said("", tool_calls=[{"type": "function", "function": CALL}])]
    model.prompt, model.writes = model.trained_on(chat, tools=[TOOL])
    assert "Find a thing." in model.prompt
    assert "red kettle" in model.writes
    settings = {"format": "generation", "messages": "m", "metric": "tool_call"}
    rows = [{"m": chat, "tools": [TOOL]}]
    found = model.score(GenerationTask, rows, monkeypatch, max_new_tokens=400, **settings)
    assert found.scores.tolist() == [1.0]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "qwen3_thinking_2507", "glm4moe"])
def test_reasoning_is_trained_on_and_not_scored(name, monkeypatch):
    model = parrot(name)
    chat = [ASKED, said("shed", reasoning_content="Not the attic.")]
    model.prompt, model.writes = model.trained_on(chat)
    thinking = said("shed", reasoning_content="Not the attic.", thinking="Not the attic.")
    assert model.render([ASKED, thinking]).startswith(
        model.prompt + model.writes.removesuffix("<eos>")
    )
    assert "Not the attic." in model.writes
    settings = {"format": "generation", "messages": "m", "max_new_tokens": 99}
    found = model.score(GenerationTask, [{"m": chat}], monkeypatch, **settings)
    assert (found.predictions, found.gold) == (["shed"], ["shed"])


def test_template_arguments_reach_the_template():
    chat = [ASKED, said("shed")]
    assert parrot("qwen3").trained_on(chat)[1] == "<think>\n\n</think>\n\nshed<|im_end|>"
    prompt, reply = parrot("qwen3", enable_thinking=False).trained_on(chat)
    assert (prompt.endswith("</think>\n\n"), reply) == (True, "shed<|im_end|>")


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages | reverse %}{{ m.content }}\n{% endfor %}",
        "{% for m in messages %}{{ m.content if loop.first else 'hidden' }}{% endfor %}",
        "{{ messages | length }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "{{ raise_exception('no') }}",
        "{% for m in %}",
    ],
)
def test_a_template_that_cannot_be_split_is_refused(source):
    with pytest.raises(InputError, match="cannot be split into a prompt and a reply"):
        Parrot(source).trained_on([ASKED, said("shed")])


@pytest.mark.parametrize(
    ("template", "thinking", "skipping"),
    [
        ("qwen3", "<think>\nFirst, add", "<think>\n\n</think>\n\n4"),
        ("qwen3_6", "First, add", "\n</think>\n\n4"),
    ],
)
def test_the_thinking_check_sees_a_model_that_stopped_thinking(
    template, thinking, skipping, monkeypatch
):
    pretrained = tiny_tokenizer()
    pretrained.chat_template = (
        Path(trl.__file__).parent / f"chat_templates/{template}.jinja"
    ).read_text()
    tokenizer = ModelTokenizer(pretrained, 1024, (), {"enable_thinking": False})
    builder = SuiteBuilder(Suite("base"), tokenizer, is_chat=True, limit=2)
    builder.add_core_checks(["thinking"])
    [check], asked = builder.suite.scored, []

    def write(model, prompts, **_):
        asked.extend(prompts)
        return [pretrained.encode(text) for text in (thinking, skipping)]

    monkeypatch.setattr("curlora.tasks.open_prompts.generate", write)
    learner = SimpleNamespace(language_model=None)
    target = LocalTarget("base", None, tokenizer, True, lambda: nullcontext(learner))
    scores = measure(target, builder.suite).predictions[check.name].scores
    assert "</think>" not in pretrained.decode(asked[0])
    assert scores.tolist() == [True, False]


@pytest.mark.parametrize("template", NAMES)
def test_the_tool_check_leaves_room_for_the_templates_own_call(template, monkeypatch):
    parrot = Parrot((FOLDER / f"{template}.jinja").read_text(), enable_thinking=False)
    builder = SuiteBuilder(Suite("base"), parrot.tokenizer, is_chat=True, limit=1)
    builder.add_core_checks(["tool_call"])
    if "tool_call" in builder.suite.left_out:
        pytest.skip("with a token for each letter, this template's preamble is too long")
    [check] = builder.suite.scored
    [case] = check.cases
    call = {"type": "function", "function": find_calls(case.expected[0])[0]}
    chat = [*case.prompt, said("", tool_calls=[call])]
    prompt, reply = parrot.trained_on(chat, tools=list(case.tools))

    def write(model, prompts, max_new_tokens, end_tokens, **_):
        forced = parrot.pretrained.decode(prompts[0]).removeprefix(prompt)
        assert reply.startswith(forced)
        tokens = parrot.pretrained.encode(reply.removeprefix(forced), add_special_tokens=False)
        return [list(takewhile(lambda token: token not in end_tokens, tokens[:max_new_tokens]))]

    monkeypatch.setattr("curlora.tasks.open_prompts.generate", write)
    learner = SimpleNamespace(language_model=None)
    target = LocalTarget("base", None, parrot.tokenizer, True, lambda: nullcontext(learner))
    assert measure(target, builder.suite).predictions["tool_call"].scores.tolist() == [True]
