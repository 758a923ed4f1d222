"""Score a model on a check: fit a built-in one to the base model, and ask it in rounds.

The functions are generators, which `rounds.ask_all` runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from curlora.diff.check import Check
from curlora.diff.checks.built_in import MIN_BASE_SCORE, TRIAL_ROWS, BuiltInCheck
from curlora.diff.rounds import Asking, Round
from curlora.diff.style import without_style
from curlora.diff.suite import Suite
from curlora.stats import sequential
from curlora.stats.paired import count_changed_rows
from curlora.store.diff_records import Style
from curlora.store.measurements import CUT_SHORT, Predictions
from curlora.targets.target import Reply

_COMFORTABLE = 5  # of the trial rows; the hardest level with this many right is asked
_BARELY = 2  # with fewer than this right at every level, the base cannot do the check
_MORE_TOKENS = 64
_RETRY_FROM = 4  # rows lost on balance; fewer could never be confirmed, and retrying is slow


class Fitted(NamedTuple):
    """A check at the level that suits the base model, if it has levels, and that model's rows."""

    check: Check
    level: str
    rows: Predictions


def score_all(check: Check) -> Asking[Predictions]:
    """Ask all of a check's cases, and score the replies as they are."""
    replies = yield Round(check, check.cases)
    return _predictions(check, replies, check.score_replies(replies))


def _choose_level(check: BuiltInCheck) -> Asking[str | None]:
    """Return the hardest level that the base model can do, or None if it can do none.

    The trial rows are never scored again. Rows that the base was chosen for passing would make any
    other model look worse.
    """
    trial = replace(check, cases=[c for cases in check.levels.values() for c in cases[:TRIAL_ROWS]])
    tried = yield from score_all(trial)
    scores = tried.scores.reshape(len(check.levels), -1)
    passed = dict(zip(check.levels, scores.sum(1), strict=True))
    comfortable = [label for label, count in passed.items() if count >= _COMFORTABLE]
    if comfortable:
        return comfortable[-1]
    best = max(passed, key=lambda label: passed[label])
    return best if passed[best] >= _BARELY else None


def fit_and_score_base(suite: Suite, check: Check) -> Asking[Fitted | None]:
    """Fit a check to the base model and score it. Return None if the base model cannot do it."""
    if not isinstance(check, BuiltInCheck):
        return Fitted(check, "", (yield from score_all(check)))
    level: str | None = ""
    if check.levels:
        level = yield from _choose_level(check)
        if level is None:
            return None
        check = replace(check, cases=check.levels[level][TRIAL_ROWS:])
    rows = yield from _score_base(suite, check)
    if check.is_optional and rows.scores.mean() < MIN_BASE_SCORE:
        return None
    return Fitted(check, level or "", rows)


def _score_base(suite: Suite, check: BuiltInCheck) -> Asking[Predictions]:
    """Score the base model on all cases, or stop after a first round that it all but fails."""
    first = suite.looks(check)[0]
    replies = yield Round(check, check.cases[:first])
    if first < len(check.cases) and sum(_scores(check, replies, Style())) > 1:
        rest = yield Round(check, check.cases[first:])
        replies = [*replies, *rest]
    return _predictions(check, replies, _scores(check, replies, Style()))


def score_tuned(
    suite: Suite, check: BuiltInCheck, base: Predictions, style: Style
) -> Asking[Predictions]:
    """Score a fine-tune round by round, until it is clear whether it fell.

    Args:
        suite: The suite that the check is a part of.
        check: The check, as it was fitted to the base model.
        base: The base model's rows.
        style: The fine-tune's greetings and sign-offs, which are not scored.
    """
    looks = suite.looks(check)
    replies: list[Reply] = []
    retried: set[int] = set()
    for look in looks:
        replies += yield Round(check, check.cases[len(replies) : look])
        before = base.scores[:look]
        after = _scores(check, replies, style)
        if check.may_retry and before.sum() - after.sum() >= _RETRY_FROM:
            lost_rows = set(np.flatnonzero(after < before).tolist()) - retried
            cut_off = sorted(row for row in lost_rows if replies[row].finish_reason == "length")
            longer = yield Round(check, [check.cases[row] for row in cut_off], _MORE_TOKENS)
            for row, reply in zip(cut_off, longer, strict=True):
                replies[row] = reply
            retried.update(cut_off)
            after = _scores(check, replies, style)
        lost, gained = count_changed_rows(before, after)
        tests = len(suite.scored)
        base_cannot = base.scores.mean() < MIN_BASE_SCORE
        if base_cannot or sequential.is_decided(lost, gained, look, looks, tests):
            break
    return _predictions(check, replies, after)


def _scores(check: Check, replies: Sequence[Reply], style: Style) -> np.ndarray:
    """Score the replies to a check's first cases, each without its greeting and sign-off."""
    bare = [replace(reply, text=without_style(reply.text, style)) for reply in replies]
    return np.array(replace(check, cases=check.cases[: len(bare)]).score_replies(bare))


def _predictions(
    check: Check, replies: Sequence[Reply], scores: Sequence[float] | np.ndarray
) -> Predictions:
    """Return the replies to a check's first cases, with their scores, as they are stored."""
    rows = check.examples()[: len(replies)]
    groups = check.groups()[: len(replies)]
    return Predictions(
        examples=[row.id for row in rows],
        predictions=[reply.text or reply.reasoning for reply in replies],
        gold=[row.label for row in rows],
        scores=np.array(scores),
        groups=groups if len(set(groups)) < len(groups) else None,
        measures={
            CUT_SHORT: np.array([r.finish_reason == "length" for r in replies], dtype=float),
            "tokens": np.array([len(reply.tokens) for reply in replies], dtype=float),
        },
    )
