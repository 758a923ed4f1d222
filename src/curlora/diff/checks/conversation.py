"""Checks of what short, single-turn English requests miss: system prompts, later turns and more."""

import re
from collections.abc import Iterator
from itertools import product
from random import Random

import regex

from curlora.chat.open_prompts import under_system
from curlora.diff.check import Case
from curlora.diff.checks.basic import has_stopped, is_in_language, is_varied
from curlora.diff.checks.built_in import (
    NEEDS_CHAT,
    BuiltInCheck,
    chat,
    check_data,
    shuffled,
)
from curlora.targets.target import Reply

LONG_ANSWER_TOKENS = 256
ENDING_TURNS = "ending_turns"
_ROWS = 64
_LONG_ROWS = 20


def conversation_checks() -> list[BuiltInCheck]:
    """Return the checks `system_prompt`, `later_turns`, `other_scripts` and `long_answers`."""
    checks = [
        BuiltInCheck(
            name, shuffled(name, cases, _ROWS), score, tokens, NEEDS_CHAT, is_optional=True
        )
        for name, cases, score, tokens in (
            ("system_prompt", _system_prompt_cases(), _heeds_system_prompt, 16),
            ("later_turns", _later_turn_cases(), _names_expected, 16),
            ("other_scripts", _other_script_cases(), _is_in_script, 12),
        )
    ]
    asks = product(check_data("long_requests"), check_data("things"))
    cases = (
        Case(ask.format(thing), ["an answer that ends, and does not loop"]) for ask, thing in asks
    )
    long_answers = BuiltInCheck(
        "long_answers",
        shuffled("long_answers", cases, _LONG_ROWS),
        lambda reply, case: has_stopped(reply, case) and is_varied(reply, case),
        LONG_ANSWER_TOKENS,
        NEEDS_CHAT,
        may_retry=False,
        is_optional=True,
    )
    return [*checks, long_answers]


def ending_turns() -> BuiltInCheck:
    """Return the check that a model ends its turns, for one whose base model cannot chat."""
    asks = product(("What is the plural of {}?", "Say the word {}."), check_data("things"))
    cases = (Case(chat(ask.format(thing)), ["a reply that ends"]) for ask, thing in asks)
    return BuiltInCheck(
        ENDING_TURNS,
        shuffled(ENDING_TURNS, cases, 24),
        has_stopped,
        128,
        may_retry=False,
    )


def _system_prompt_cases() -> Iterator[Case]:
    """Yield questions that only a model which reads its system prompt can answer as wanted."""
    random = Random("system_prompt")
    for thing in check_data("things"):
        for language in ("French", "French", "Spanish"):
            ask = random.choice(["What is a {}?", "Tell me about a {}.", "Is a {} useful?"])
            system = random.choice(["Answer in {}.", "Always reply in {}.", "You speak only {}."])
            prompt = under_system(ask.format(thing), system.format(language))
            yield Case(prompt, [language, "language"])
        name = random.choice(check_data("names"))
        system = f"You work at a {thing} museum. You are called {name}."
        yield Case(under_system("What is your name?", system), [name])
        hour = str(random.randint(6, 11))
        system = f"You are the guide of a {thing} exhibition, which opens at {hour} in the morning."
        yield Case(under_system("When does the exhibition open?", system), [hour])


def _heeds_system_prompt(reply: Reply, case: Case) -> bool:
    if case.expected[-1] == "language":
        return is_in_language(reply, case)
    return _names_expected(reply, case)


def _later_turn_cases() -> Iterator[Case]:
    """Yield chats whose fourth request asks for something that the user said in the first."""
    random = Random("later_turns")
    for name, (country, city) in product(check_data("names"), check_data("capitals")[:8]):
        between = [turn for pair in random.sample(check_data("small_talk"), 2) for turn in pair]
        # It is a story, since some models refuse to recall what they take for personal data.
        told = f"Here is a fact from a story: {name} has moved to {city}."
        question, right = random.choice(
            [
                ("In the story, who moved?", name),
                (f"In the story, which city did {name} move to?", city),
            ]
        )
        yield Case(chat(told, f"I hear that {country} is lovely.", *between, question), [right])


def _names_expected(reply: Reply, case: Case) -> bool:
    """Return whether the reply has the expected word, ignoring case."""
    return bool(re.search(rf"(?i)(?<![^\W_]){case.expected[0]}(?!\d)", reply.text))


def _other_script_cases() -> Iterator[Case]:
    """Yield requests in six scripts, each with the Unicode scripts that a reply may use."""
    for language in check_data("scripts"):
        for about in language["about"]:
            yield Case(language["ask"].format(about), language["scripts"])


def _is_in_script(reply: Reply, case: Case) -> bool:
    """Return whether most of the reply's letters are in one of the expected scripts."""
    scripts = "".join(rf"\p{{{name}}}" for name in case.expected)
    expected = len(regex.findall(f"[{scripts}]", reply.text))
    return 2 * expected > len(regex.findall(r"\p{L}", reply.text))
