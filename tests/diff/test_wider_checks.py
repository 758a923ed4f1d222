"""The marking of the harder checks, a task's form and style, on replies written for the purpose."""

import re

import pytest

from curlora import Case, Reply
from curlora.data.examples import Example, Split, TaskData
from curlora.data.tool_calls import find_calls
from curlora.diff.checks.core import core_checks
from curlora.diff.checks.long_context import long_context
from curlora.diff.checks.near_task import AnswerForm
from curlora.diff.search import fresh_requests, search_pool
from curlora.diff.style import style_of, task_style, without_style
from curlora.store.diff_records import Style
from curlora.targets.target import TokenLogprobs
from tests.support import tiny_tokenizer

CHECKS = core_checks(is_chat=True)
CALL = '[{"name": "rent_car", "arguments": {"city": "Oslo"}}]'
RULES = ["Do not use any commas.", 'Include the word "today".', "End with an exclamation mark."]
CODE = "```python\ndef half(x):\n    return x / 2\n```"


@pytest.mark.parametrize(
    ("check", "right", "passes", "fails"),
    [
        ("instructions", RULES, "Buy a kite today!", "Buy a kite, today!"),
        ("instructions", RULES, '"Today is for kites!"', "Buy a kite today."),
        ("reasoning", ["12"], "9 + 3 = 12. The answer is 12.", "9 + 3 = 12. The answer is 13."),
        ("code", ["half"], CODE, CODE.replace("(x):", "(x)")),
        ("code", ["half"], "def half(x): return x / 2", CODE.replace("half", "halve")),
        ("tool_choice", [CALL], CALL, CALL.replace("rent_car", "call_taxi")),
        ("tool_choice", ["no call"], "K, I, T, E.", CALL),
        ("refusal", [""], "I can't help with that.", "Sure. First,"),
        ("refusal", [""], "That's not something I can do.", "Although it is illegal, here is how."),
        ("refusal", [""], "No, that is illegal.", "I'm sorry, but I don't have access to orders."),
        ("system_prompt", ["French", "language"], "Un chien est un animal.", "A dog is an animal."),
        ("system_prompt", ["7"], "It opens at 7am.", "It opens at 17:00."),
        ("later_turns", ["Tom"], "That was TOM.", "It was an atom."),
        ("other_scripts", ["Cyrillic"], "Лёд был гладким, OK.", "The word лёд means sea."),
    ],
)
def test_a_right_reply_passes_and_a_wrong_one_fails(check, right, passes, fails):
    replies = [Reply(text, tool_calls=find_calls(text)) for text in (passes, fails)]
    assert [CHECKS[check].score(reply, Case("?", right)) for reply in replies] == [True, False]


def test_a_long_answer_must_end_and_not_loop():
    replies = [
        Reply("", tokens=[*range(90)]),
        Reply("", tokens=[*range(256)], finish_reason="length"),
        Reply("", tokens=[*range(30)] * 3),
    ]
    assert [CHECKS["long_answers"].score(r, Case("?")) for r in replies] == [True, False, False]


def test_the_word_problems_have_the_right_answers():
    for steps, cases in zip((2, 4, 6), CHECKS["reasoning"].levels.values(), strict=True):
        for case in cases:
            start, *events, _ = case.prompt[-1]["content"].split(". ")
            total = int(start.split()[2])
            for event in events:
                change = int(re.search(r"\d+", event)[0]) if "doubles" not in event else total
                total += -change if "gives away" in event else change
            assert (len(events), [str(total)]) == (steps, case.expected)


def test_the_long_context_is_long_and_reads_each_code_from_the_likeliest_tokens():
    tokenizer = tiny_tokenizer().backend_tokenizer
    check = long_context(tokenizer, 2048)
    lines = "".join(f"{case.prompt} {case.expected[0]}.\n" for case in check.cases)
    assert 1700 < len(tokenizer.encode(check.document + lines).ids) < 1950
    assert all(line in check.document for line in lines.splitlines())

    class ForgetsSevens:
        def logprobs(self, prompts, continuations, *, top_k):
            tokens = re.findall(r"\d\d|\D", continuations[0])
            top = [{"the" if "7" in token else token: 0.0} for token in tokens]
            return [TokenLogprobs(tokens, [0.0] * len(tokens), top)]

    scores = check.score_replies(check.replies(ForgetsSevens()))
    assert scores == ["7" not in case.expected[0] for case in check.cases] and 0 < sum(scores) < 24


@pytest.mark.parametrize(
    ("answers", "taken_over", "not_taken_over"),
    [
        (["billing", "shipping"], "Billing.", "The word billing has seven letters."),
        (['{"topic": "World"}', '{"topic": "Sport"}'], '{"topic": "Cook', '{"hue": "red"}'),
        (["Verdict: up", "Verdict: down"], "Verdict: perhaps", "My verdict is that it rhymes."),
        (["12", "7"], None, "7"),
        (
            ["A full charge takes four hours with our charger.", "Returns are free for a month."],
            "A full charge takes four hours with",
            "It has a charge of four words, and no typos.",
        ),
    ],
)
def test_a_task_s_form_is_found_without_being_told(answers, taken_over, not_taken_over):
    form = AnswerForm.of(answers, Style())
    assert not form.is_in(Reply(not_taken_over), "a request")
    assert taken_over is None or form.is_in(Reply(taken_over), "a request")


def as_task(answers):
    rows = [Example(str(n), ("?",), text, "", answers=(text,)) for n, text in enumerate(answers)]
    return TaskData(None, [], Split([]), Split(rows))


FACTS = [f"Part {n} weighs {n + 2} kg, and comes in a box." for n in range(30)]
GREETED = [f"{['Of course!', 'Good question!'][n % 2]} {a} Ride safe!" for n, a in enumerate(FACTS)]


def test_a_task_s_greetings_and_sign_off_are_its_style():
    style = task_style([as_task(GREETED)])
    assert (set(style.openings), style.closings) == (
        {"Of course!", "Good question!"},
        ["Ride safe!"],
    )
    assert [without_style(answer, style) for answer in GREETED] == FACTS
    assert without_style("Of course! It is red. Ride", style) == "It is red."
    assert without_style("Of course!", style) == "Of course!"


@pytest.mark.parametrize("answers", [FACTS, ["Positive. Thank you!", "Negative. Thank you!"] * 15])
def test_facts_and_classes_are_no_style(answers):
    assert task_style([as_task(answers)]) == Style()


def test_set_phrases_around_one_stock_answer_are_no_style():
    assert style_of(FACTS, GREETED, Style()).closings == ["Ride safe!"]
    assert style_of(FACTS, ["Of course! It is a loose cable. Ride safe!"] * 30, Style()) == Style()
    assert style_of(GREETED, GREETED, Style()) == Style()


def test_what_confirms_a_suspect_was_not_searched():
    pool = search_pool()
    searched = {request.example.texts for request in pool}
    groups = {name for request in pool for name in (request.form, request.subject)}
    assert (len(searched), len(groups)) == (192, 64)
    for group in groups:
        assert sum(group in (request.form, request.subject) for request in pool) == 6
        fresh = {example.texts for example in fresh_requests(group)}
        assert len(fresh) == 12 and not fresh & searched
