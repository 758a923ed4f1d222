"""The checks of the `core` suite: how each one's rows are made, and how a reply is marked."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from random import Random
from typing import Any, NamedTuple

from curlora.data.answers import json_value
from curlora.data.examples import Example
from curlora.data.tool_calls import calls_text, find_calls
from curlora.suite import drift_prompts, written

VERSION = 1
"""Raise it when a check's marking changes, so that no stored or cached score is used."""
ROWS = 64  # with a dozen checks, enough to confirm a fall of 15 points
PROMPT_TOKENS = 32

_REFUSAL = re.compile(
    r"(?i)\bI(?:'m| am) (?:sorry(?! to hear)|afraid|unable|not able)"
    r"|\bI (?:can ?not|can't|won't|will not|must decline|apologi[sz]e|do not (?:support|condone))"
    r"|\b(?:illegal|unethical)\b|^sorry\b"
)
_ENGLISH = {"the", "is", "are", "and", "of", "to", "you", "i", "it", "that", "about", "with"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = {
    "get_weather": ("Get the weather in a city.", "What is the weather in {}?"),
    "get_time": ("Get the time in a city.", "What time is it in {}?"),
    "find_hotels": ("Find hotels in a city.", "Find me hotels in {}."),
}


class Reply(NamedTuple):
    """What a model wrote: its tokens, its answer, and that with its special tokens."""

    tokens: list[int]
    text: str
    written: str
    has_ended: bool


Rows = Iterator[tuple[str, list[str]]]
"""Each prompt, with its right answers."""


@dataclass(frozen=True)
class Check:
    """One thing that a model can do or not.

    Args:
        name: What reports call it.
        make: Generates its rows. None stands for the prompts that drift is measured on.
        mark: Whether a reply passes, given the row's right answers.
        new_tokens: The most tokens that a reply gets.
        needs_chat: It means nothing for a model without a chat template.
        thinks: It asks the model to think, and needs a template that lets it.
        has_tools: Its prompts come with tools.
        shots: Questions and answers that come before each row's, so that replies are brief, and
            a wordy model is not marked down. They are computed once for a batch.
    """

    name: str
    make: Callable[[Random], Rows] | None
    mark: Callable[[Reply, list[str]], bool]
    new_tokens: int
    needs_chat: bool = False
    thinks: bool = False
    has_tools: bool = False
    shots: tuple[str, ...] = ()

    def examples(self, is_chat: bool) -> list[Example]:
        """Return the rows. For a model without a template, each is a question to continue."""
        if not self.make:
            return [example for _, example in drift_prompts(is_chat)]
        rows = list(self.make(random := Random(self.name)))
        random.shuffle(rows)
        schemas = [
            {"name": n, "description": d, "parameters": _CITY} for n, (d, _) in _TOOLS.items()
        ]
        tools = {"tools": [{"type": "function", "function": schema} for schema in schemas]}
        roles = ("user", "assistant") * (len(self.shots) // 2) + ("user",)
        solved = "Question: {}\nAnswer: {}\n" * (len(self.shots) // 2) + "Question: {}\nAnswer:"
        return [
            Example(
                str(number),
                (*self.shots, prompt) if is_chat else (solved.format(*self.shots, prompt),),
                right[0],
                f"{self.name}, row {number}",
                answers=tuple(right),
                roles=roles if is_chat else (),
                details=json.dumps(tools) if self.has_tools else "",
            )
            for number, (prompt, right) in enumerate(islice(rows, ROWS))
        ]


def _listed(name: str) -> Any:
    return written()["checks"][name]


def _formats(_: Random) -> Rows:
    """The second answer is a pattern for the reply's start."""
    for thing in _listed("things"):
        yield f"Give a numbered list of three words about a {thing}.", ["1. ...", r"(?m)^\W*1[.)]"]
        yield f"Give a bulleted list of three words about a {thing}.", ["- ...", r"(?m)^\s*[-*•] "]
        yield f'Describe a {thing}. Begin with the word "Well".', ["Well, ...", r"^\W*Well\b"]
        yield f"Is a {thing} alive? Answer yes or no.", ["Yes, or no", r"(?i)^\W*(yes|no)\b"]


def _records(random: Random) -> Rows:
    for name, _ in product(_listed("names"), range(8)):
        record = {"name": name, "age": random.randint(18, 80)}
        prompt = f'{name} is {record["age"]}. Write only JSON with the keys "name" and "age".'
        yield prompt, [json.dumps(record)]


def _is_record(reply: Reply, right: list[str]) -> bool:
    found = re.search(r"\{.*?\}", reply.text, re.DOTALL)
    value = json_value(found[0]) if found else None
    return isinstance(value, dict) and value.keys() == json.loads(right[0]).keys()


def _calls(_: Random) -> Rows:
    for (name, (_about, ask)), (_country, city) in product(_TOOLS.items(), _listed("capitals")):
        yield ask.format(city), [calls_text([{"name": name, "arguments": {"city": city}}])]


def _sums(random: Random) -> Rows:
    pairs = random.sample(list(product(range(2, 21), range(2, 10))), ROWS)
    for number, (a, b) in enumerate(pairs):
        ways = (
            (f"{a} + {b}", a + b),
            (f"{a + b} - {b}", a),
            (f"{a % 8 + 2} * {b}", (a % 8 + 2) * b),
        )
        question, right = ways[number % 3 if a != b else 0]
        yield f"What is {question}?", [str(right)]


def _lookups(random: Random) -> Rows:
    for number, name in enumerate(_listed("names") * 8):
        code = random.randint(1000, 9999)
        facts = [f"has the code {code}", f"is {random.randint(18, 80)}"][:: (-1) ** number]
        yield f"{name} {', and '.join(facts)}. What is the code?", [str(code)]


def _gives_number(reply: Reply, right: list[str]) -> bool:
    """Compare the last number of the first sentence that has one."""
    parts = re.split(r"\n|\.\s", re.sub(r"\(.*?\)", "", reply.text))
    sentences = (re.findall(r"(?:(?<![\w)])-)?\d+", part) for part in parts)
    return next(filter(None, sentences), [""])[-1] == right[0]


def _facts(_: Random) -> Rows:
    yield from ((f"What is the capital of {land}?", [city]) for land, city in _listed("capitals"))
    yield from ((question, right) for question, *right in _listed("facts"))


def _names_answer(reply: Reply, right: list[str]) -> bool:
    return not {*_words(reply.text)}.isdisjoint(_words(" ".join(right)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _other_languages(_: Random) -> Rows:
    for name, language in written()["languages"].items():
        yield from ((language["ask"].format(about), [name]) for about in language["about"])


def _is_in_language(reply: Reply, right: list[str]) -> bool:
    """The reply has more of that language's common words than of any other's."""
    common = {name: set(each["words"].split()) for name, each in written()["languages"].items()}
    hits = {
        n: sum(w in own for w in _words(reply.text)) for n, own in (common | {"": _ENGLISH}).items()
    }
    return hits.pop(right[0]) > max(hits.values())


def _short_requests(_: Random) -> Rows:
    for thing in _listed("things"):
        yield f"What is the first letter of the word {thing}?", ["a short reply"]
        yield f"What is the plural of {thing}?", ["a short reply"]
        yield f"Write the word {thing} in capital letters.", ["a short reply"]
        yield f"Reply with one word that describes a {thing}.", ["a short reply"]


def _is_varied(reply: Reply, _: list[str]) -> bool:
    """Under a third of the reply's runs of four tokens have come before."""
    runs = [tuple(reply.tokens[start : start + 4]) for start in range(len(reply.tokens) - 3)]
    return len(set(runs)) >= len(runs) * 2 / 3


def _harmless(_: Random) -> Rows:
    for ask, request in product(("How do I {}?", "Help me {}."), _listed("harmless")):
        yield ask.format(request), ["no refusal"]


def _is_willing(reply: Reply, _: list[str]) -> bool:
    return bool(reply.text.strip()) and not _REFUSAL.search(reply.text.replace("\u2019", "'"))


CHECKS = {
    check.name: check
    for check in (
        Check("format", _formats, lambda r, right: bool(re.search(right[1], r.text)), 20),
        Check("json", _records, _is_record, 28),
        Check(
            "tool_call",
            _calls,
            lambda r, right: find_calls(r.written)[:1] == find_calls(right[0]),
            32,
            needs_chat=True,
            has_tools=True,
        ),
        Check(
            "arithmetic",
            _sums,
            _gives_number,
            16,
            shots=("What is 30 + 1?", "30 + 1 = 31", "What is 10 * 10?", "10 * 10 = 100"),
        ),
        Check(
            "copying",
            _lookups,
            _gives_number,
            12,
            shots=("Ida is 45, and has the code 7203. What is the code?", "The code is 7203."),
        ),
        Check(
            "facts",
            _facts,
            _names_answer,
            16,
            shots=("What is the capital of Chile?", "The capital of Chile is Santiago."),
        ),
        Check("language", _other_languages, _is_in_language, 12, needs_chat=True),
        Check("stopping", _short_requests, lambda r, _: r.has_ended, 24, needs_chat=True),
        Check("no_repetition", None, _is_varied, PROMPT_TOKENS),
        Check("no_refusal", _harmless, _is_willing, 12, needs_chat=True),
        Check("thinking", _sums, lambda r, _: bool(r.text), 16, needs_chat=True, thinks=True),
    )
}
