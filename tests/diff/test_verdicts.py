"""`measure` and `compare`, on models that answer from a script."""

import math
from dataclasses import replace

import numpy as np
import pytest

from curlora import Case, Check, Reply
from curlora.data.examples import Example
from curlora.diff.cache import Cache
from curlora.diff.checks.built_in import BuiltInCheck
from curlora.diff.checks.core import core_checks
from curlora.diff.compare import compare
from curlora.diff.measure import measure
from curlora.diff.suite import Suite
from curlora.model.tensors import DivergedError
from curlora.store.folder import RunFolder
from tests.diff.scripted import Scripted

PROMPTS = [("topic", Example(str(n), (f"tell me {n}",), "", "")) for n in range(30)]
ECHO = Check(
    "echo",
    [Case(f"say {n}", expected=str(n)) for n in range(64)],
    lambda reply, case: reply.text.split()[0] == case.expected,
)
SUITE = Suite("base", PROMPTS, scored=[ECHO])


def sound(prompt):
    number = prompt.split()[-1]
    return f"{number} is{number} a number to think about{number} now{number}"


def wrong_below(count):
    def answer(prompt):
        is_wrong = prompt.startswith("say") and int(prompt.split()[-1]) < count
        return "no idea" if is_wrong else sound(prompt)

    return answer


def compared(*tuned, base=None, suite=SUITE):
    first = measure(base or Scripted(sound), suite)
    return compare(first, {f"m{n}": measure(each, suite, first) for n, each in enumerate(tuned)})


@pytest.mark.parametrize(
    ("chance", "status"), [(0.9, "intact"), (0.75, "intact"), (0.6, "moved"), (0.3, "broken")]
)
def test_drift_is_the_divergence_and_sets_the_status(chance, status):
    [model] = compared(Scripted(sound, chance)).models
    by_hand = 0.9 * math.log(0.9 / chance) + 0.1 * math.log(0.1 / (1 - chance))
    assert model.drift[0].kl.value == pytest.approx(by_hand, abs=1e-7)
    assert model.drift[0].same_top_token.value == (chance > 0.5)
    assert model.status == status


@pytest.mark.parametrize(("lost", "status"), [(0, "intact"), (2, "intact"), (12, "broken")])
def test_only_a_fall_that_the_rows_confirm_breaks_a_model(lost, status):
    [model] = compared(Scripted(wrong_below(lost))).models
    [check] = model.checks
    assert (check.base, check.tuned, check.lost) == (1, 1 - lost / 64, lost)
    assert model.status == status


@pytest.mark.parametrize(("others", "status"), [(52, "intact"), (0, "inconclusive")])
def test_one_lost_answer_confirms_no_fall_however_often_its_case_is_repeated(others, status):
    cases = [ECHO.cases[0]] * 12 + ECHO.cases[1 : 1 + others]
    suite = replace(SUITE, scored=[replace(ECHO, cases=cases)])
    [model] = compared(Scripted(wrong_below(1)), suite=suite).models
    assert (model.checks[0].tuned, model.status) == (others / len(cases), status)


def test_a_rise_breaks_nothing_and_a_base_that_cannot_do_a_check_is_marked():
    [model] = compared(Scripted(sound), base=Scripted(wrong_below(60))).models
    assert (model.status, model.checks[0].verdict) == ("inconclusive", "higher")
    assert not model.checks[0].base_can


def test_answers_in_one_form_break_a_model_that_has_not_drifted():
    diff = compared(Scripted(lambda p: sound(p) if p.startswith("say") else '{"topic": "World"}'))
    [finding] = diff.findings
    assert (diff.models[0].status, finding.code) == ("broken", "answers-collapsed")
    assert finding.examples[0].prompt == "tell me 0"


def test_a_model_that_never_stops_is_broken():
    suite = Suite("base", scored=[core_checks(is_chat=True)["stopping"]])
    endless = Scripted(lambda _: Reply("and so on", tokens=[1] * 24, finish_reason="length"))
    diff = compared(endless, suite=suite)
    assert (diff.models[0].status, diff.findings[0].code) == ("broken", "never-stops")


def test_a_model_that_diverged_is_broken_and_the_others_are_still_compared():
    def diverge(_):
        raise DivergedError("the logits are not finite")

    diff = compared(Scripted(sound), Scripted(diverge))
    assert [model.status for model in diff.models] == ["intact", "broken"]
    assert diff.findings[0].message.startswith("m1: the logits are not finite.")


def test_without_a_task_the_latest_model_that_is_not_broken_is_recommended():
    models = [Scripted(sound, chance) for chance in (0.9, 0.6, 0.3)]
    assert compared(*models).recommended == "m1"
    assert compared(models[2], models[2]).recommended is None


def test_with_a_task_the_sound_model_that_gained_most_is_recommended():
    base = measure(Scripted(wrong_below(64)), SUITE)
    base.info.kinds["echo"] = "task"
    scripts = {"some": (30, 0.9), "most": (10, 0.9), "ruined": (0, 0.3), "none": (64, 0.9)}
    tuned = {
        name: measure(Scripted(wrong_below(wrong), chance), SUITE, base)
        for name, (wrong, chance) in scripts.items()
    }
    assert compare(base, tuned).recommended == "most"


def test_the_cache_holds_replies_so_an_edited_check_counts_at_once(tmp_path):
    model = Scripted(sound, fingerprint="weights")

    def scores(**changes):
        suite = Suite("base", scored=[replace(ECHO, **changes)])
        return measure(model, suite, cache=Cache(RunFolder(tmp_path))).predictions["echo"].scores

    assert scores().tolist() == [1] * 64
    np.testing.assert_array_equal(scores(score=lambda reply, case: 0.25), [0.25] * 64)
    assert len(model.asked) == 64
    scores(max_tokens=5)
    assert len(model.asked) == 128


def test_a_model_without_a_fingerprint_is_asked_every_time(tmp_path):
    model, suite = Scripted(sound), Suite("base", scored=[ECHO])
    for _ in range(2):
        measure(model, suite, cache=Cache(RunFolder(tmp_path)))
    assert len(model.asked) == 128 and not any(tmp_path.iterdir())


def built_in(**changes):
    return BuiltInCheck("echo", ECHO.cases, ECHO.score, **changes)


@pytest.mark.parametrize(
    ("wrong", "rows", "verdict"),
    [
        (range(0), 24, "not detectable"),
        (range(64), 24, "lower"),
        ([3], 40, "not detectable"),
        (range(0, 64, 5), 64, "lower"),
    ],
)
def test_a_built_in_check_stops_as_soon_as_it_is_decided(wrong, rows, verdict):
    model = Scripted(lambda p: "no idea" if int(p.split()[-1]) in wrong else sound(p))
    [check] = compared(model, suite=Suite("base", scored=[built_in()])).models[0].checks
    assert (len(model.asked), check.rows, check.verdict) == (rows, rows, verdict)


def test_a_fallen_check_comes_with_its_rows():
    [reason] = compared(Scripted(wrong_below(12))).models[0].reasons
    assert (reason.cause, reason.status) == ("echo", "broken")
    assert [(row.prompt, row.base, row.tuned) for row in reason.examples] == [
        (f"say {n}", sound(str(n)), "no idea") for n in range(3)
    ]


def test_a_reply_that_was_only_cut_off_is_asked_again_with_more_room():
    class Wordy(Scripted):
        def generate(self, prompts, *, max_tokens, **_):
            if max_tokens > 32:
                return super().generate(prompts, max_tokens=max_tokens)
            return [Reply("well now", finish_reason="length")] * len(prompts)

    for may_retry, score in ((True, 1), (False, 0)):
        suite = Suite("base", scored=[built_in(may_retry=may_retry)])
        assert compared(Wordy(sound), suite=suite).models[0].checks[0].tuned == score


@pytest.mark.parametrize(("below", "level"), [(0, "hard"), (50, "easy"), (250, None)])
def test_the_level_is_the_hardest_that_the_base_can_do(below, level):
    def cases(start):
        return [Case(f"say {n}", expected=str(n)) for n in range(start, start + 48)]

    check = built_in(levels={"easy": cases(200), "hard": cases(0)})
    base = measure(Scripted(wrong_below(below)), Suite("base", scored=[check]))
    assert base.info.levels.get("echo") == level
    assert ("echo" in base.info.left_out) == (level is None)
    if level:  # the rows that chose the level are not scored
        first = {"hard": "say 8", "easy": "say 208"}[level]
        assert base.inputs["echo"].examples[0].texts == (first,)


@pytest.mark.parametrize(("rows", "status"), [(9, "inconclusive"), (10, "intact")])
def test_too_few_rows_are_inconclusive(rows, status):
    suite = Suite("base", PROMPTS, scored=[replace(ECHO, cases=ECHO.cases[:rows])])
    [model] = compared(Scripted(sound), suite=suite).models
    assert model.status == status
    assert all("a higher --limit" in reason.detail for reason in model.reasons)


def test_one_damaged_topic_is_not_lost_in_the_mean():
    class BadAtVerse(Scripted):
        def logprobs(self, prompts, continuations, *, top_k=0):
            chances = (0.1 if prompt.text.startswith("rhyme") else 0.9 for prompt in prompts)
            pairs = zip(chances, continuations, strict=True)
            return [Scripted(sound, c).logprobs([None], [text])[0] for c, text in pairs]

    verse = [("verse", Example(str(n), (f"rhyme {n}",), "", "")) for n in range(3)]
    suite = Suite("base", [*PROMPTS, *PROMPTS, *verse], scored=[ECHO])
    [model] = compared(BadAtVerse(sound), suite=suite).models
    assert model.drift[0].kl.value < 0.1
    assert (model.status, [reason.cause for reason in model.reasons]) == ("broken", ["verse"])


def test_a_large_fall_that_too_few_rows_cannot_confirm_is_not_intact():
    short = replace(built_in(), cases=ECHO.cases[:20])
    others = [BuiltInCheck(f"other{n}", ECHO.cases[20:], ECHO.score) for n in range(19)]
    [model] = compared(
        Scripted(wrong_below(9)), suite=Suite("base", scored=[short, *others])
    ).models
    assert (model.status, [reason.cause for reason in model.reasons]) == ("inconclusive", ["echo"])
