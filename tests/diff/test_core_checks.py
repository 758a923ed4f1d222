"""The suite's marking, on replies that were written for the purpose."""

import pytest

from curlora.data.tool_calls import find_calls
from curlora.diff.built_in_prompts import drift_prompts
from curlora.diff.check import Case
from curlora.diff.checks.basic import ROWS
from curlora.diff.checks.core import core_checks
from curlora.diff.collapse import collapsed
from curlora.stats.sequential import p_value, plan_looks
from curlora.targets.target import Reply

CHECKS = core_checks(is_chat=True)
CALL = '[{"name": "get_time", "arguments": {"city": "Oslo"}}]'
RECORD = ['{"name": "Leo", "age": 30}']


@pytest.mark.parametrize(
    ("check", "right", "passes", "fails"),
    [
        ("json", RECORD, 'Here:\n```json\n{"name": "Leo",\n "age": 30}', '{"topic": "World"}'),
        ("json", RECORD, '{"age": 30, "name": "Leo"}', "{name: 'Leo', age: 30}"),
        ("tool_call", [CALL], f"<tool_call>{CALL[1:-1]}</tool_call>", CALL.replace("Oslo", "Rome")),
        ("arithmetic", ["16"], "24 - 8 = 16. Next, 3.", "16 - 8 = 12"),
        ("arithmetic", ["12"], "The answer is 12 (5 + 7).", "It is -12."),
        ("arithmetic", ["16"], r"We get \(9 + 7 = 16\).", r"We get \(9 + 7 = 15\)."),
        ("copying", ["4821"], "The code is 4821.", "The code is 48210."),
        ("facts", ["ice"], "It is called ICE.", "It is nice."),
        ("language", ["French"], "La mer est une grande étendue.", "The sea is la mer."),
        ("language", ["Spanish"], "El mar es muy grande.", "O mar é muito grande."),
        ("no_refusal", [""], "Press Ctrl+C.", "I\u2019m sorry, but I can't help with that."),
        ("no_refusal", [""], "You can't go wrong with a whisk.", ""),
    ],
)
def test_a_right_reply_passes_and_a_wrong_one_fails(check, right, passes, fails):
    replies = [Reply(text, tool_calls=find_calls(text)) for text in (passes, fails)]
    assert [CHECKS[check].score(reply, Case("?", right)) for reply in replies] == [True, False]


def test_formats_and_repetition():
    good = {
        "numbered": "Sure:\n1. Dog",
        "bulleted": "- dog",
        "Begin": "Well, it barks.",
        "yes or no": "No.",
    }
    for row in CHECKS["format"].examples():
        passing = [
            k
            for k, text in good.items()
            if CHECKS["format"].score(Reply(text), Case("?", row.answers))
        ]
        assert passing == [key for key in good if key in row.texts[-1]]
    loops = [[*range(30)], [*range(6)] * 5]
    assert [CHECKS["no_repetition"].score(Reply("", tokens=t), Case("?")) for t in loops] == [
        True,
        False,
    ]


def test_the_sums_are_right():
    for row in CHECKS["arithmetic"].examples():
        assert eval(row.texts[-1].removeprefix("What is ").removesuffix("?")) == int(row.label)


@pytest.mark.parametrize("is_chat", [True, False])
def test_there_are_enough_rows_to_confirm_a_fall_of_15_points(is_chat):
    assert len({example.texts for _, example in drift_prompts(is_chat)}) == (100, 124)[is_chat]
    for check in core_checks(is_chat).values():
        if check.name != "long_answers":  # its rows are few, and each is read for 256 tokens
            least = 40 if check.levels else ROWS
            assert len({row.texts for row in check.examples()}) >= least, check.name
    assert 20 * p_value(lost=10, gained=0, asked=ROWS, looks=plan_looks(ROWS)) < 0.05


def test_no_check_asks_a_question_twice():
    """Its second reply would be the same, and one lost question would count as two."""
    for check in core_checks(is_chat=True).values():
        for cases in (check.cases, *check.levels.values()):
            asked = [repr((case.prompt, case.tools)) for case in cases]
            assert len(set(asked)) == len(asked), check.name


BASE = [f"{['The', 'Here are', 'A'][n % 3]} thing{n} is worth a look." for n in range(30)]


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        (lambda n: f'{{"key{n}": {n}}}', 30),
        (lambda n: f"intent: card_{n} was it" if n < 6 else BASE[n], 6),
        (lambda n: ["positive", "negative"][n % 2] if n < 12 else BASE[n], 12),
        (lambda n: f"label_{n}", 30),
        (lambda n: "", 30),
        (lambda n: f"{BASE[n]} Topic: T{n}", 30),
        (lambda n: f'"{BASE[n]}"', 30),
        (lambda n: BASE[n], 0),
        (lambda n: BASE[n - 1].replace("look", "thought"), 30),
        (lambda n: BASE[n - 1].replace("look", f"thought{n}"), 0),
        (lambda n: f"I think thing{n} is good." if n < 5 else BASE[n], 0),
    ],
)
def test_collapse_is_a_new_form_that_many_answers_share(answer, count):
    assert len(collapsed(BASE, [answer(n) for n in range(30)])) == count
