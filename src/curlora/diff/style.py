"""Tell a style, such as a greeting and a sign-off, from the answer that it surrounds."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from curlora.data.examples import TaskData
from curlora.diff.collapse import COLLAPSE_LIMIT, collapsed
from curlora.store.diff_records import Style

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！])\s*")  # noqa: RUF001 - Chinese punctuation
_LONGEST_OPENING = 6  # words
_LONGEST_CLOSING = 16
_MIN_USES = 3
_MIN_SHARE = 0.08  # of the answers, for each phrase
_MIN_COVERED = 0.3  # of the answers, for all the greetings together
_TASK_COVERED = 0.7


def task_style(tasks: Sequence[TaskData]) -> Style:
    """Return the greetings and sign-offs that most of the tasks' right answers have."""
    answers = [
        answer for data in tasks for row in data.eval.examples for answer in row.right_answers
    ]
    openings = _set_phrases(answers, [], _opening, _TASK_COVERED)
    closings = _set_phrases(answers, [], _closing, _TASK_COVERED)
    # Where each question has a stock answer, its last sentence recurs too, and is no sign-off.
    closings = [each for each in closings if len(each.split()) <= _LONGEST_OPENING]
    style = Style(openings=openings, closings=closings)
    if len({without_style(answer, style) for answer in answers}) < _MIN_USES:
        return Style()  # what recurs is the answer itself, such as a class
    return style


def style_of(base: Sequence[str], tuned: Sequence[str], of_task: Style) -> Style:
    """Return the set phrases that a fine-tune puts around its answers, and its base does not.

    If the answers between such phrases have collapsed, only those of the task count as a style.

    Args:
        base: The base model's answer to each prompt.
        tuned: The fine-tune's.
        of_task: The style of the task that it was tuned for.
    """
    known = Style(
        openings=[each for each in of_task.openings if each in map(_opening, tuned)],
        closings=[each for each in of_task.closings if each in map(_closing, tuned)],
    )
    if known.openings:  # an answer that is cut off shows no sign-off
        known.closings = of_task.closings
    openings = _set_phrases(tuned, base, _opening, _MIN_COVERED)
    closings = _set_phrases(tuned, base, _closing, 0)
    style = Style(
        openings=list(dict.fromkeys([*known.openings, *openings])),
        closings=list(dict.fromkeys([*known.closings, *closings])),
    )
    bare = [without_style(answer, style) for answer in tuned]
    return known if len(collapsed(base, bare)) > COLLAPSE_LIMIT * len(bare) else style


def greeting_in(answer: str, style: Style) -> str:
    """Return the greeting that an answer opens with, and the space after it, or ""."""
    for opening in style.openings:
        rest = answer.removeprefix(opening)
        if rest != answer and rest.strip():
            return answer.removesuffix(rest.lstrip())
    return ""


def without_style(answer: str, style: Style) -> str:
    """Return an answer without its greeting and sign-off, unless nothing else would be left."""
    answer = answer.removeprefix(greeting_in(answer, style))
    *before, last = _sentences(answer)
    # The sign-off may have been cut off by the limit on tokens.
    if before and any(closing.startswith(last) for closing in style.closings):
        return answer.rstrip().removesuffix(last).rstrip()
    return answer


def _set_phrases(
    answers: Sequence[str], base: Sequence[str], find: Callable[[str], str], covered: float
) -> list[str]:
    """Return the phrases that `find` gives for many of the answers, and for few of the base's.

    There are none unless, all together, they are in the share `covered` of the answers.
    """
    counts, base_counts = (Counter(filter(None, map(find, each))) for each in (answers, base))
    least = max(_MIN_USES, _MIN_SHARE * len(answers) if covered else 0)
    found = [p for p, uses in counts.most_common() if uses >= least and uses > 3 * base_counts[p]]
    return found if sum(counts[phrase] for phrase in found) >= covered * len(answers) else []


def _opening(answer: str) -> str:
    """Return an answer's first sentence if it is short and more follows, and otherwise ""."""
    first, *rest = _sentences(answer)
    is_words = bool(re.match(r"[^\W\d]", first)) and ":" not in first
    return first if rest and is_words and len(first.split()) <= _LONGEST_OPENING else ""


def _closing(answer: str) -> str:
    """Return an answer's last sentence if it is finished and not the only one, and otherwise ""."""
    *before, last = _sentences(answer)
    is_finished = bool(re.match(r"[^\W\d].*[.!?]$", last)) and last not in before
    return last if before and is_finished and len(last.split()) <= _LONGEST_CLOSING else ""


def _sentences(answer: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(answer.strip()) if each] or [""]
