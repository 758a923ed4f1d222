"""The built-in text metrics, against values worked out from their definitions."""

import json

import pytest
from torchmetrics.functional.text import squad

from curlora.tasks.metrics import best_score


@pytest.mark.parametrize(
    ("said", "right"),
    [
        *[("7", "-7"), ("-3", "3"), ("45", "4.5"), ("2.70", "270"), ("34", "3/4"), ("5", ".5")],
        *[("1020", "10-20"), ("35", "3,5"), ("930", "9:30"), ("$4", "-$4"), ("4", "\u22124")],
        *[("", "A"), ("the", "A"), ("B", "A, B"), ("B", "A B"), ("x < 2", "x > 2"), ("C", "C++")],
        *[(":(", ":)"), ("温度是5度", "温度是-5度"), ("👍", "👎"), ("x", "-x"), ("", "?")],
    ],
)
def test_different_answers_do_not_match(said, right):
    assert best_score("exact_match", said, [right]) == 0
    assert best_score("f1", said, [right]) < 1


@pytest.mark.parametrize(
    ("said", "right"),
    [
        *[("The Attic!", "attic"), ("A.", "A"), ("(a)", "A"), ("an owl", "owl"), ("U.S.", "US")],
        *[("\u201cOslo\u201d", "Oslo"), ("¿Qué?", "qué"), ("東京。", "東京"), ("«да»", "Да")],
        *[("it\u2019s", "it's"), ("cafe\u0301", "café"), ("STRASSE", "Straße"), ("**8**", "8")],
        *[("1,250", "1250"), ("$12.", "12"), ("\u22126", "-6"), ("0.5", ".5"), ("+3", "3")],
        *[("\uff11\uff12", "12"), ("-2.5.", "-2.5"), ("10\u201320", "10-20"), ("", "")],
    ],
)
def test_spellings_of_one_answer_match(said, right):
    assert best_score("exact_match", said, [right]) == best_score("f1", said, [right]) == 1


@pytest.mark.parametrize(
    ("said", "right", "f1"),
    [
        ("我喜欢猫", "我喜欢小猫", 2 * 4 / 9),
        ("ねこがいる", "いぬがいる", 3 / 5),
        ("แมว", "แมวดำ", 2 * 3 / 7),  # the last two code points are one character
        ("GPU很快", "GPU很慢", 2 / 3),
        ("고양이 좋아", "고양이 싫어", 1 / 2),  # Korean has spaces
    ],
)
def test_f1_counts_characters_where_a_script_has_no_spaces(said, right, f1):
    assert best_score("f1", said, [right]) == pytest.approx(f1)


@pytest.mark.parametrize(
    ("prediction", "answers"),
    [
        ("The Denver Broncos!", ["denver broncos"]),
        ("in the year 1,066 AD", ["1066", "the year 1066"]),
        ("a a cat cat dog", ["cat dog dog"]),
        ("", ["the"]),
        ("", ["cat"]),
        ("theatre\u2013an  (annex)", ["The atre", "annex"]),
    ],
)
def test_squad_scores_equal_torchmetrics(prediction, answers):
    target = {"answers": {"text": answers, "answer_start": [0] * len(answers)}, "id": "0"}
    expected = squad({"prediction_text": prediction, "id": "0"}, target)
    assert 100 * best_score("squad_exact_match", prediction, answers) == expected["exact_match"]
    assert 100 * best_score("squad_f1", prediction, answers) == pytest.approx(expected["f1"].item())


@pytest.mark.parametrize(
    ("said", "right", "score"),
    [
        ("So she has 18 eggs.", "9 * 2 = 18\n#### 18", 1),
        ("9 * 2 = 18\n#### 16", "9 * 2 = 18\n#### 18", 0),
        ("#### 1,200\nThat took 3 steps.", "#### 1200", 1),
        ("#### Step 1\nIt costs $4.50", "4.5", 1),
        (r"\boxed{\frac{1}{2}} after 4 tries", "0.5", 1),
        ("The answer is **-3**, as 2 - 5 shows", "-3", 1),
        ("3", "-3", 0),
        ("pages 10-12", "12", 1),
        ("no idea", "none", 0),
        ("9" * 5000, "9", 0),
    ],
)
def test_final_number(said, right, score):
    assert best_score("final_number", said, [right]) == score


@pytest.mark.parametrize(
    ("said", "score"),
    [
        ('{"b": [1.0, true],\n "a": "x"}', 1),
        ('Here:\n```json\n{"a": "x", "b": [1, true]}\n```', 1),
        ('{"a": "X", "b": [1, true]}', 0),
        ('{"a": "x", "b": [1, 1]}', 0),
        ('{"a": "x", "b": [true, 1]}', 0),
        ('{"a": "x", "b": [1, true], "c": null}', 0),
        ('{"a": "x", "b": [1, true]', 0),
        ("[" * 900 + "]" * 900, 0),
    ],
)
def test_json(said, score):
    assert best_score("json", said, ['{"a": "x", "b": [1, true]}']) == score


FIND = {"name": "find", "arguments": {"item": "mug", "count": 2}}
WAIT = {"name": "wait", "arguments": {}}


@pytest.mark.parametrize(
    ("said", "right", "score"),
    [
        (f"<tool_call>{json.dumps(FIND)}</tool_call>", [FIND], 1),
        ('{"name": "find", "parameters": {"count": 2, "item": "mug"}}', [FIND], 1),
        ('[wait(), find(item="mug", count=2)]', [FIND, WAIT], 1),
        ('find(item="mug", count="2")', [FIND], 0),
        ('find(item="mug")', [FIND], 0),
        ('find(item="mug", count=2, fast=true)', [FIND], 0),
        ('seek(item="mug", count=2)', [FIND], 0),
        ("[wait(), wait()]", [FIND, WAIT], 0),
        ("I will look.", [FIND], 0),
        ("I will look.", "There is no tool for that.", 1),
        ("wait()", "There is no tool for that.", 0),
    ],
)
def test_tool_call(said, right, score):
    assert best_score("tool_call", said, [json.dumps(right)]) == score


@pytest.mark.parametrize(
    ("metric", "said", "right"),
    [
        ("exact_match", "A-", "A"),
        ("exact_match", "C#", "C"),
        ("exact_match", "A and B", "and B"),
        ("final_number", "1e-3", "3"),
    ],
)
def test_grades_languages_and_exponents_are_not_lost(metric, said, right):
    assert (best_score(metric, said, [right]), best_score(metric, said, [said])) == (0, 1)
