"""A user's own checks, from Python and from the command line."""

import csv
import io
import math
from pathlib import Path

import pytest
from huggingface_hub import constants
from peft import LoraConfig

import curlora
from curlora import Case, Check, InputError, Reply
from tests.fine_tunes import nudged
from tests.safety.project import contents
from tests.support import TEMPLATE, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

OURS = """
import curlora

cases = [curlora.Case("the qzxj cat"), curlora.Case([{"role": "user", "content": "some soup"}])]
polite = curlora.Check("polite", cases, lambda reply, case: %s, max_tokens=3)
both = [polite, curlora.Check("other", cases, lambda reply, case: 1)]
"""


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(Path("base"), "llama", max_position_embeddings=128)
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    nudged("base", "tuned", LoraConfig(target_modules="all-linear"), size=0.3)


def diff(*checks, **options):
    return curlora.diff("tuned", checks=checks, limit=2, out="out", progress=False, **options)


def check(score=lambda reply, case: True, prompt="the cat", **options):
    return Check("polite", [Case(prompt)], score, **options)


def test_a_check_is_given_each_model_s_reply_and_is_listed_under_its_name(adapter):
    replies = []

    def score(reply, case):
        replies.append(reply)
        return len(replies) == 1

    found = diff(check(score, max_tokens=3)).models[0].checks[-1]
    assert (found.name, found.kind, found.base, found.tuned) == ("polite", "check", 1, 0)
    assert [len(reply.tokens) for reply in replies] == [3, 3] and replies[0] != replies[1]
    assert not curlora.gate("out", min_scores={"polite": 1}, max_drift=99).passed


def test_an_edited_file_counts_at_once_and_no_model_is_asked_again(adapter, cli, measured):
    for score in (0.5, 0.25):
        measured.clear()
        Path("ours.py").write_text(OURS % score)
        done = cli("diff", "tuned", "--limit", 2, "--check", "ours.py:both", "--out", "out")
        polite, other = curlora.load_results("out").diff.models[0].checks[-2:]
        assert (done.code, polite.tuned, other.name) == (0, score, "other")
    assert not measured and "with 2 cases" in done.err


def test_a_repeated_case_counts_once_in_the_stored_results_too(adapter, cli):
    scores = iter([1, 1, 0, 0])
    found = diff(Check("polite", [Case("the cat")] * 2, lambda reply, case: next(scores)))
    assert found.models[0].checks[-1].verdict == "untested"
    assert cli("report", "out").code == 0
    assert curlora.load_results("out").diff.models == found.models


def test_replies_to_a_user_s_cases_stay_out_of_the_shared_cache(adapter):
    diff()
    shared = contents(constants.HF_ASSETS_CACHE)
    diff(check(prompt="the qzxj cat"))
    assert contents(constants.HF_ASSETS_CACHE) == shared
    assert len(contents("out/runs/checkpoints/cache")) == 2
    diff()
    assert not contents("out/runs/checkpoints/cache")


def test_a_check_that_raises_is_named_with_its_case_and_the_earlier_results_stay(adapter, cli):
    before = diff()
    Path("ours.py").write_text(OURS % "case.prompt.strip() and 1")
    done = cli("diff", "tuned", "--limit", 2, "--check", "ours.py:polite", "--out", "out")
    assert done.code == 2
    assert "check polite, case 2 ('some soup'): `score` raised AttributeError" in done.err
    assert "ours.py, line 5" in done.err
    assert curlora.load_results("out").diff.models == before.models


@pytest.mark.parametrize("value", [None, "yes", 2, -0.1, math.nan, [1]], ids=repr)
def test_what_is_no_score_is_refused(value):
    with pytest.raises(InputError, match=r"check polite, case 1 \('the cat'\): `score` returned"):
        check(lambda reply, case: value).score_replies([Reply("hello")])


MISTAKES = {
    "must be a list of cases": lambda: Check("a", ["hello"], bool),
    "must be a function": lambda: Check("a", [Case("hello")], "please"),
    "must be its name": lambda: Check([Case("hello")], bool, 3),
    'Did you mean "tools"': lambda: check(needs={"tool"}),
    "`stop` is 'x'": lambda: check(stop="x"),
    "`max_tokens` is 0": lambda: check(max_tokens=0),
    "must be a text, or a list of messages": lambda: Case({"role": "user", "content": "hello"}),
    "nothing to reply to": lambda: Case([{"role": "assistant", "content": "hello"}]),
    "score.reply, case.": lambda: check(lambda reply: 1).score_replies([Reply("hello")]),
    "that name is taken": lambda: diff(Check("json", [Case("hello")], max)),
    "check polite: that name is taken": lambda: diff(check(), check()),
    "polite, case 1: is too long": lambda: diff(check(prompt="the cat " * 99)),
    "lets the model think": lambda: diff(check(needs={"thinking"})),
    "write it as FILE.py:NAME": lambda: diff("ours.py"),
    "there is no file theirs.py": lambda: diff("theirs.py:polite"),
    'Did you mean "polite"': lambda: diff("ours.py:polit"),
    "ours.py:cases: is a list. It must be": lambda: diff("ours.py:cases"),
    "`checks` has a function": lambda: diff(check),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(adapter, message):
    Path("ours.py").write_text(OURS % 1)
    with pytest.raises(InputError, match=message):
        MISTAKES[message]()


def test_the_csv_has_the_drift_and_the_verdicts(adapter, cli):
    [model] = diff(Check("=polite", [Case("the cat")], lambda reply, case: 0.5)).models
    rows = list(csv.DictReader(io.StringIO(cli("report", "out", "--format", "csv").out)))
    assert {(row["model"], row["status"]) for row in rows} == {("tuned", "broken")}
    assert (rows[0]["kind"], rows[0]["measure"]) == ("drift", "kl")
    assert float(rows[0]["tuned"]) == model.drift[0].kl.value > 0.5
    assert [row["verdict"] for row in rows[2:]] == [each.verdict for each in model.checks]
    assert (rows[-1]["name"], rows[-1]["tuned"]) == ("'=polite", "0.5")
