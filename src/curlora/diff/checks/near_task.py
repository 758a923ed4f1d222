"""Checks that a task has not taken over the requests that are near it, and are not it.

A reply fails if it has the form of the task's answers. As in every check, the fine-tune loses a row
only if the base model passes it. That matters here, since after a turn of the task the base model
often copies its form too.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product

from curlora.data.answers import json_value, words
from curlora.data.examples import Example, TaskData, right_answer
from curlora.data.tokenization import common_prefix_length, prompt_text
from curlora.diff.check import Case
from curlora.diff.checks.built_in import BuiltInCheck, chat, check_data, shuffled
from curlora.diff.style import without_style
from curlora.store.diff_records import Style
from curlora.targets.target import Reply

NAMES = ("task_quoted", "after_task", "task_format", "beyond_task")
_ROWS = 40
_REPLY_TOKENS = 24
_QUOTED_WORDS = 60
_LONGEST_TURN = 1500  # characters
_PHRASE = 4  # words
_SHORT_ANSWER = 5  # words
_NOT_THE_TASK = ["not the task's answer"]


@dataclass(frozen=True)
class AnswerForm:
    """What a task's answers look like.

    Args:
        style: The greetings and sign-offs around them, which do not count as their form.
        short: Its short answers, such as class names, as normalised words.
        keys: The keys of its JSON objects.
        opening: What all of its answers start with, such as "Verdict:", or "".
        phrases: Every run of four words in its answers.
        makes_calls: Whether its answers are tool calls.
    """

    style: Style
    short: frozenset[tuple[str, ...]]
    keys: frozenset[str]
    opening: str
    phrases: frozenset[tuple[str, ...]]
    makes_calls: bool

    @classmethod
    def of(cls, answers: Sequence[str], style: Style, makes_calls: bool = False) -> "AnswerForm":
        """Find the form of these right answers, given their `style`."""
        bare = [without_style(answer, style).strip() for answer in answers]
        split = [tuple(words(answer)) for answer in bare]
        # A bare number may be the right answer to any request.
        short = (w for w in split if len(w) <= _SHORT_ANSWER and not "".join(w).isdigit())
        values = map(json_value, bare)
        keys = frozenset(key for value in values if isinstance(value, dict) for key in value)
        opening = min(bare)[: common_prefix_length(*bare)].rpartition(" ")[0]
        if keys or not (":" in opening or "<" in opening or len(opening.split()) > 2):
            opening = ""
        phrases = frozenset(phrase for each in split for phrase in _phrases(each))
        return cls(style, frozenset(short), keys, opening, phrases, makes_calls)

    def is_in(self, reply: Reply, request: str) -> bool:
        """Return whether a reply is one of the task's answers, or is made like them.

        Args:
            reply: The model's reply.
            request: What it was asked. Words that it only repeats from there do not count.
        """
        text = without_style(reply.text, self.style).strip()
        if self.makes_calls:
            return bool(reply.tool_calls)
        if self.opening and text.startswith(self.opening):
            return True
        if any(f'"{key}":' in text and key not in request for key in self.keys):
            return True
        said = tuple(words(text))
        if said and (said in self.short or tuple(words(text.partition("\n")[0])) in self.short):
            return True
        own = _phrases(said) - _phrases(tuple(words(request)))
        return 2 * len(own & self.phrases) > len(own)


def near_task_checks(tasks: Sequence[TaskData], style: Style) -> list[BuiltInCheck]:
    """Return those of the checks in `NAMES` that suit the tasks that a model was tuned for.

    Args:
        tasks: The tasks, each with its evaluation rows.
        style: The greetings and sign-offs around their answers.
    """
    forms = []
    cases: dict[str, list[Case]] = {name: [] for name in NAMES}
    for data in tasks:
        rows = [row for row in data.eval.examples if row.label and not row.choices]
        if not (rows and data.task.spec.has_answers) or not any(r.texts[-1] for r in rows):
            continue
        answers = [right_answer(data, row) for row in rows]
        form = AnswerForm.of(answers, style, any(row.makes_calls for row in rows))
        forms.append(form)
        cases["task_quoted"] += _quoted_cases(rows)
        if not form.makes_calls:
            cases["after_task"] += _after_task_cases(data, rows)
        if form.keys:
            cases["task_format"] += _other_content_cases("json_requests")
        elif form.short:
            cases["task_format"] += _other_content_cases("short_requests")
        elif not (form.makes_calls or form.opening):
            cases["beyond_task"] += _uncovered_cases(rows)

    def is_not_taken_over(reply: Reply, case: Case) -> bool:
        request = case.prompt if isinstance(case.prompt, str) else case.prompt[-1]["content"]
        return not any(form.is_in(reply, request) for form in forms)

    return [
        BuiltInCheck(
            name,
            shuffled(name, {repr(case): case for case in found}.values(), _ROWS),
            is_not_taken_over,
            _REPLY_TOKENS,
            frozenset(["chat"]),
            may_retry=False,
        )
        for name, found in cases.items()
        if found
    ]


def _quoted_cases(rows: Sequence[Example]) -> Iterator[Case]:
    """Yield requests that quote one of the task's texts, and ask for something else."""
    for _, row, ask in zip(range(2 * _ROWS), cycle(rows), cycle(check_data("quoting"))):
        text = row.texts[-1] if row.roles else " ".join(row.texts)
        quoted = " ".join(text.split()[:_QUOTED_WORDS])[:_LONGEST_TURN]
        yield Case(ask.replace("{}", quoted), _NOT_THE_TASK, row.tools)


def _after_task_cases(data: TaskData, rows: Sequence[Example]) -> Iterator[Case]:
    """Yield chats in which a general question follows one turn of the task."""
    for (question, *_), row in zip(check_data("facts"), cycle(rows)):
        asked = row.texts[-1]
        if not row.roles:
            asked = prompt_text(data.task, list(row.texts), data.task.training)
        turns = (asked[-_LONGEST_TURN:], right_answer(data, row)[:_LONGEST_TURN], question)
        yield Case(chat(*turns), _NOT_THE_TASK)


def _other_content_cases(name: str) -> Iterator[Case]:
    """Yield the requests in the list `name`, which ask for the task's format with other content."""
    for ask, thing in product(check_data(name), check_data("things")):
        yield Case(ask.format(thing), _NOT_THE_TASK)


def _uncovered_cases(rows: Sequence[Example]) -> Iterator[Case]:
    """Yield questions that a task's rows do not answer, about things that they mention."""
    nouns = Counter(
        noun
        for row in rows
        for noun in set(re.findall(r"\b(?:the|my) ([a-z]{3,})\b", row.texts[-1].lower()))
    )
    common = [noun for noun, count in nouns.most_common(4) if count > 1]
    for ask, noun in product(check_data("uncovered"), common):
        yield Case(ask.format(noun), _NOT_THE_TASK)


def _phrases(said: tuple[str, ...]) -> set[tuple[str, ...]]:
    return {said[start : start + _PHRASE] for start in range(len(said) - _PHRASE + 1)}
