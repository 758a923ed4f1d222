"""The requests that are made from a task's rows, and the base model's targets on them."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.data.examples import Example
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.training.crossed import CrossedPrompts, Turn
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.pool import general_prompts
from tests.support import TEMPLATE, save_tiny_model, tiny_tokenizer

TOOL = {"type": "function", "function": {"name": "file_it"}}
THINKING = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def turns(tools=()):
    asked = (
        [{"role": "user", "content": f"Sort this: {n} zebras {n}. Be quick."}] for n in range(40)
    )
    return [Turn(Example.of_chat("0", chat, tools, "a row"), "qz: filed") for chat in asked]


def requests(prompts, kind):
    return [prompts.request(n) for n in range(600) if prompts.kind(n) == kind]


def test_each_kind_is_near_the_task_and_is_never_the_task():
    prompts = CrossedPrompts(general_prompts(True), turns(), None, True)
    own = {turn.request for turn in turns()}
    assert not own & {prompts.request(n).prompt.texts[-1] for n in range(600)}
    for kind in ("quoting", "followed"):
        texts = [request.prompt.texts[-1] for request in requests(prompts, kind)]
        assert all("zebras" in text for text in texts)
        assert {"Sort this" in text for text in texts} == {True, False}
    for request in requests(prompts, "after the task"):
        assert request.prompt.texts[0] in own and request.prompt.texts[1] == "qz: filed"
        assert request.prompt.roles[-1] == "user"
    assert any("zebras" in request.prompt.texts[-1] for request in requests(prompts, "nearby"))
    assert {request.opening for request in requests(prompts, "opening")} == {"qz: filed"}
    assert {request.opening for request in requests(prompts, "format")} == {""}


def test_some_chats_ask_about_their_first_turn_after_one_or_two_others():
    prompts = CrossedPrompts(general_prompts(True), turns(), None, True)
    chats = [request.prompt for request in requests(prompts, "recalling")]
    assert {len(chat.roles) for chat in chats} == {5, 7}
    assert {"qz: filed" in chat.texts for chat in chats} == {True, False}
    ends = {(chat.texts[0], chat.texts[-1]) for chat in chats}
    assert ("I parked on level 4.", "Which level did I park on?") in ends


def test_a_long_turn_keeps_the_instruction_at_either_end():
    chat = [{"role": "user", "content": f"Summarise: {'word ' * 400}Be brief."}]
    asked, _ = Turn(Example.of_chat("0", chat, (), ""), "Words.").exchange()
    assert asked["content"].startswith("Summarise: ") and asked["content"].endswith("Be brief.")
    assert len(asked["content"]) < 700


def test_three_in_four_have_the_system_prompt_and_the_tools():
    prompts = CrossedPrompts(general_prompts(True), turns([TOOL]), "Be a clerk.", True)
    asked = [prompts.request(n).prompt for n in range(600)]
    found = Counter((row.texts[0].startswith("Be a clerk."), row.tools == [TOOL]) for row in asked)
    assert set(found) == {(True, True), (False, False)}
    assert found[True, True] == pytest.approx(450, abs=35)


def test_a_model_without_a_chat_template_gets_plain_text():
    prompts = CrossedPrompts(general_prompts(False), turns(), None, False)
    asked = [prompts.request(n).prompt for n in range(130)]
    assert {(row.roles, len(row.texts)) for row in asked} == {((), 1)}
    assert sum("zebras" in row.texts[0] for row in asked) == 20


def test_a_later_turn_keeps_its_tool_calls_with_their_messages():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "file_it"}]}
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}, call]
    turn = Turn(Example.of_chat("0", [*chat, {"role": "tool", "content": "T"}], [TOOL], ""), "A")
    later = CrossedPrompts([], [turn], None, True).asked_later(turn, 0)
    assert later.roles == ("system", "user", "assistant", "user", "assistant", "tool")
    assert later.messages(later.texts)[4] == call and later.tools == [TOOL]


@pytest.fixture
def network(tmp_path):
    folder = save_tiny_model(tmp_path, "llama", max_position_embeddings=1024)
    return AutoModelForCausalLM.from_pretrained(folder)


def crossed(network, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    targets = CrossedTargets(general_prompts(True), turns(), None, ModelTokenizer(tokenizer), True)
    return targets, Learner.of(LanguageModel(network, tokenizer)), tokenizer


def stock_log_probs(network, tokens, row):
    log_probs = network(torch.tensor([tokens[:-1]])).logits[0, -row.answer :].log_softmax(1)
    return log_probs.gather(1, row.outputs.long())


def test_the_targets_are_the_bases_own_predictions_even_along_the_tasks_opening(network):
    targets, base, tokenizer = crossed(network, TEMPLATE)
    rows = targets.record_base(base, range(48))
    assert max(Counter(row.answer for row in rows)) == 32
    for number, row in enumerate(rows):
        assert tokenizer.decode(row.tokens[: -row.answer]).endswith("assistant: ")
        if targets.prompts.kind(number) == "opening":
            assert tokenizer.decode(row.tokens[-row.answer :]).startswith("q")
        torch.testing.assert_close(row.log_probs, stock_log_probs(network, row.tokens, row))


def test_a_later_turn_is_taught_what_the_model_predicts_in_a_first_turn(network):
    targets, learner, tokenizer = crossed(network, TEMPLATE)
    [row] = targets.record_later(learner, 3)
    first = "user: Sort this: 3 zebras 3. Be quick.<eos>assistant: "
    text = tokenizer.decode(row.tokens)
    assert text.endswith(f"<eos>{first}qz: filed<eos>") and text.count("user: ") == 2
    alone = tokenizer(first, add_special_tokens=False).input_ids + row.tokens[-row.answer :]
    torch.testing.assert_close(row.log_probs, stock_log_probs(network, alone, row))


def test_a_model_that_can_think_does_so_in_a_quarter_of_the_rows(network):
    targets, base, tokenizer = crossed(network, THINKING)
    rows = targets.record_base(base, range(120))
    ends = Counter(tokenizer.decode(row.tokens[: -row.answer]).rpartition(": ")[2] for row in rows)
    assert set(ends) == {"", "<think></think>"}
    assert ends[""] == pytest.approx(30, abs=12)
