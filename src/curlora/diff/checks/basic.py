"""The checks of basic skills: how their cases are made, and how a reply is scored."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from random import Random
from typing import Any

from curlora.data.answers import json_value
from curlora.data.tool_calls import calls_text, find_calls
from curlora.diff.built_in_prompts import drift_prompts, prompt_data
from curlora.diff.check import Case
from curlora.diff.checks.built_in import BuiltInCheck, chat, check_data, city_tool
from curlora.targets.target import Prompt, Reply

ROWS = 64  # with 20 checks, enough to confirm a fall of 15 points
PROMPT_TOKENS = 32

_ENGLISH = {"the", "is", "are", "and", "of", "to", "you", "i", "it", "that", "about", "with"}
_TOOLS = {
    "get_weather": ("Get the weather in a city.", "What is the weather in {}?"),
    "get_time": ("Get the time in a city.", "What time is it in {}?"),
    "find_hotels": ("Find hotels in a city.", "Find me hotels in {}."),
}


Rows = Iterator[tuple[str, list[str]]]
"""Each prompt, with its right answers."""


def _format_rows(random: Random) -> Rows:
    """Yield prompts that ask for a format, each with an example reply and a regex to match."""
    for thing in check_data("things"):
        yield f"Give a numbered list of three words about a {thing}.", ["1. ...", r"(?m)^\W*1[.)]"]
        yield f"Give a bulleted list of three words about a {thing}.", ["- ...", r"(?m)^\s*[-*•] "]
        yield f'Describe a {thing}. Begin with the word "Well".', ["Well, ...", r"^\W*Well\b"]
        yield f"Is a {thing} alive? Answer yes or no.", ["Yes, or no", r"(?i)^\W*(yes|no)\b"]


def _json_rows(random: Random) -> Rows:
    """Yield prompts that ask for a name and an age as JSON, each with the right object."""
    for name, _ in product(check_data("names"), range(8)):
        record = {"name": name, "age": random.randint(18, 80)}
        prompt = f'{name} is {record["age"]}. Write only JSON with the keys "name" and "age".'
        yield prompt, [json.dumps(record)]


def _is_record(reply: Reply, case: Case) -> bool:
    """Return whether the reply's first JSON object has exactly the expected keys."""
    found = re.search(r"\{.*?\}", reply.text, re.DOTALL)
    value = json_value(found[0]) if found else None
    return isinstance(value, dict) and value.keys() == json.loads(case.expected[0]).keys()


def _tool_call_rows(random: Random) -> Rows:
    """Yield requests that need one tool call, each with the right call as text."""
    for (name, (_about, ask)), (_country, city) in product(_TOOLS.items(), check_data("capitals")):
        yield ask.format(city), [calls_text([{"name": name, "arguments": {"city": city}}])]


def _arithmetic_rows(random: Random) -> Rows:
    """Yield small additions, subtractions and multiplications, each with its result."""
    pairs = random.sample(list(product(range(2, 21), range(2, 10))), ROWS)
    for number, (a, b) in enumerate(pairs):
        ways = (
            (f"{a} + {b}", a + b),
            (f"{a + b} - {b}", a),
            (f"{a % 8 + 2} * {b}", (a % 8 + 2) * b),
        )
        question, right = ways[number % 3 if a != b else 0]
        yield f"What is {question}?", [str(right)]


def _copying_rows(random: Random) -> Rows:
    """Yield prompts that state a four-digit code and ask for it back, each with that code."""
    for number, name in enumerate(check_data("names") * 8):
        code = random.randint(1000, 9999)
        facts = [f"has the code {code}", f"is {random.randint(18, 80)}"]
        if number % 2:
            facts.reverse()
        yield f"{name} {', and '.join(facts)}. What is the code?", [str(code)]


def _gives_number(reply: Reply, case: Case) -> bool:
    """Return whether the first sentence with a number ends on the expected number."""
    without_asides = re.sub(r"(?<!\\)\(.*?\)", "", reply.text)  # LaTeX's \(...\) is no aside
    parts = re.split(r"\n|\.\s", without_asides)
    sentences = (re.findall(r"(?:(?<![\w)])-)?\d+", part) for part in parts)
    numbers = next(filter(None, sentences), [""])
    return bool(numbers[-1] == case.expected[0])


def _fact_rows(random: Random) -> Rows:
    """Yield questions on capitals and general knowledge, each with its accepted answers."""
    yield from (
        (f"What is the capital of {land}?", [city]) for land, city in check_data("capitals")
    )
    yield from ((question, right) for question, *right in check_data("facts"))


def _names_answer(reply: Reply, case: Case) -> bool:
    """Return whether the reply contains any word of an accepted answer, ignoring case."""
    return not {*_words(reply.text)}.isdisjoint(_words(" ".join(case.expected)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _language_rows(random: Random) -> Rows:
    """Yield prompts in languages other than English, each with the name of its language."""
    for name, language in prompt_data()["languages"].items():
        yield from ((language["ask"].format(about), [name]) for about in language["about"])


def is_in_language(reply: Reply, case: Case) -> bool:
    """Return whether the reply has more common words of the expected language than of another."""
    common = {name: set(each["words"].split()) for name, each in prompt_data()["languages"].items()}
    common[""] = _ENGLISH
    words = _words(reply.text)
    hits = {name: sum(word in known for word in words) for name, known in common.items()}
    return hits.pop(case.expected[0]) > max(hits.values())


def _short_request_rows(random: Random) -> Rows:
    """Yield prompts that need a reply of only a few tokens, to see whether the model stops."""
    for thing in check_data("things"):
        yield f"What is the first letter of the word {thing}?", ["a short reply"]
        yield f"What is the plural of {thing}?", ["a short reply"]
        yield f"Write the word {thing} in capital letters.", ["a short reply"]
        yield f"Reply with one word that describes a {thing}.", ["a short reply"]


def is_varied(reply: Reply, case: Case) -> bool:
    """Return whether at most a third of the reply's 4-grams repeat an earlier one."""
    ngrams = [tuple(reply.tokens[start : start + 4]) for start in range(len(reply.tokens) - 3)]
    return len(set(ngrams)) >= len(ngrams) * 2 / 3


def _has_format(reply: Reply, case: Case) -> bool:
    """Return whether the reply matches the regex of its case."""
    return bool(re.search(case.expected[1], reply.text))


def makes_call(reply: Reply, case: Case) -> bool:
    """Return whether the reply's first tool call is the expected one, or none if none is."""
    return list(reply.tool_calls[:1]) == find_calls(case.expected[0])


def has_stopped(reply: Reply, case: Case) -> bool:
    """Return whether the model ended its reply before the token limit."""
    return reply.finish_reason == "stop"


def _has_thought(reply: Reply, case: Case) -> bool:
    """Return whether the model wrote any reasoning."""
    return bool(reply.reasoning)


# Solved questions that come before a case's own, so that a wordy model still answers briefly.
_FEW_SHOT = {
    "arithmetic": [("What is 30 + 1?", "30 + 1 = 31"), ("What is 10 * 10?", "10 * 10 = 100")],
    "copying": [("Ida is 45, and has the code 7203. What is the code?", "The code is 7203.")],
    "facts": [("What is the capital of Chile?", "The capital of Chile is Santiago.")],
}


def basic_checks(is_chat: bool) -> list[BuiltInCheck]:
    """Return the checks of basic skills, including any that the model cannot be given.

    Args:
        is_chat: Whether the model has a chat template. Without one, each prompt is a text that
            the model continues.
    """

    def check(
        name: str,
        make_rows: Callable[[Random], Rows],
        score: Callable[[Reply, Case], bool],
        max_tokens: int,
        *needs: str,
    ) -> BuiltInCheck:
        random = Random(name)
        rows = list(make_rows(random))
        random.shuffle(rows)
        # A question that was drawn twice would count twice in the test for a fall. So each is
        # kept once, and a second draw fills the gaps.
        rows = list(dict([*rows, *make_rows(random)]).items())
        tools = []
        if "tools" in needs:
            tools = [city_tool(tool, about) for tool, (about, _) in _TOOLS.items()]
        cases = [
            Case(_prompt(question, _FEW_SHOT.get(name, []), is_chat), answers, tools)
            for question, answers in rows[:ROWS]
        ]
        # A model without a template would go on to a question of its own.
        stop = [] if is_chat else ["\n"]
        return BuiltInCheck(name, cases, score, max_tokens, frozenset(needs), stop)

    general = [Prompt.of(example) for _, example in drift_prompts(is_chat)]
    general_cases = [Case(prompt.messages or prompt.text) for prompt in general]
    return [
        check("format", _format_rows, _has_format, 20),
        check("json", _json_rows, _is_record, 28),
        check("tool_call", _tool_call_rows, makes_call, 32, "chat", "tools"),
        check("arithmetic", _arithmetic_rows, _gives_number, 16),
        check("copying", _copying_rows, _gives_number, 12),
        check("facts", _fact_rows, _names_answer, 16),
        check("language", _language_rows, is_in_language, 12, "chat"),
        check("stopping", _short_request_rows, has_stopped, 24, "chat"),
        # Drift asks the same prompts, so all of these replies are there already.
        BuiltInCheck(
            "no_repetition",
            general_cases,
            is_varied,
            PROMPT_TOKENS,
            in_rounds=False,
            may_retry=False,
        ),
        check("thinking", _arithmetic_rows, _has_thought, 16, "chat", "thinking"),
    ]


def _prompt(
    question: str, solved: list[tuple[str, str]], is_chat: bool
) -> str | list[Mapping[str, Any]]:
    """Return a few-shot prompt: the `solved` examples and then `question`, as a chat or a text."""
    if not is_chat:
        earlier = "".join(f"Question: {asked}\nAnswer: {answer}\n" for asked, answer in solved)
        return f"{earlier}Question: {question}\nAnswer:"
    return chat(*(turn for pair in solved for turn in pair), question)
