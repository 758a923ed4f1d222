"""A check that a model can still find what it was told thousands of tokens earlier.

All of its rows share one long text, so it costs one forward pass. The model is shown a list of the
right answers after that text, and a row passes if it would have written that answer itself.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from random import Random

from tokenizers import Tokenizer

from curlora.diff.check import Case
from curlora.diff.checks.built_in import BuiltInCheck, check_data
from curlora.targets.target import Prompt, Reply, Target

NAME = "long_context"
SHORTEST_CONTEXT = 1024
"""The check is left out for a model that reads fewer tokens than this."""
_TOKENS = 3400
_ROWS = 24
_DIGITS = 4
_CODE_TOKENS = _DIGITS + 1  # and the space before them
_SPARE_TOKENS = 200  # for the chat template


@dataclass(frozen=True)
class RecallCheck(BuiltInCheck):
    """A check whose cases are lines that follow one long text.

    Args:
        document: The text, with the answers at its start.
    """

    document: str = ""

    def replies(self, target: Target) -> list[Reply]:
        """Return, for each case, the digits that the model finds likeliest at its answer."""
        [scored] = target.logprobs([Prompt(self.document)], ["".join(self._lines())], top_k=1)
        replies: list[Reply] = []
        shown = written = ""
        for token, top in zip(scored.tokens, scored.top, strict=True):
            if not _digits(token):
                continue
            shown += _digits(token)
            written += _digits(next(iter(top))) or "?"
            if len(shown) >= len(self.cases[len(replies)].expected[0]):
                replies.append(Reply(written))
                shown = written = ""
        return replies

    def written_replies(self, write: Callable[[Prompt, list[str], int], list[str]]) -> list[Reply]:
        """Return the same replies from a server, which writes on from just before each answer.

        Args:
            write: Is given a prompt, several starts of a reply, and the most tokens to add to each.
        """
        lines = self._lines()
        starts = [f"{''.join(lines[:n])}{case.prompt}" for n, case in enumerate(self.cases)]
        texts = write(Prompt(self.document), starts, _CODE_TOKENS)
        return [Reply("".join(re.findall("[0-9]", text))[:_DIGITS] or "?") for text in texts]

    def _lines(self) -> list[str]:
        return [f"{case.prompt} {case.expected[0]}.\n" for case in self.cases]


def long_context(tokenizer: Tokenizer, context: int | None) -> RecallCheck:
    """Return the check, with a text that nearly fills 3,400 tokens or the model's context.

    Args:
        tokenizer: The base model's, to count tokens with.
        context: The most tokens that the model reads, if there is a limit.
    """

    def length(text: str) -> int:
        return len(tokenizer.encode(text).ids)

    random = Random(NAME)
    places = [*check_data("things"), *check_data("names")][:_ROWS]
    codes = random.sample(range(1000, 10_000), _ROWS)
    cases = [Case(f"The {p} code is", [str(code)]) for p, code in zip(places, codes, strict=True)]
    facts = "".join(f"{case.prompt} {case.expected[0]}.\n" for case in cases)
    random.shuffle(cases)

    sentences = product(check_data("names"), ("liked", "painted", "missed"), check_data("things"))
    filler = [f"{name} {verb} the {thing}." for name, verb, thing in sentences] * 3
    random.shuffle(filler)
    total = min(_TOKENS, (context or _TOKENS + _SPARE_TOKENS) - _SPARE_TOKENS)
    room = total - 2 * length(facts)
    count = max(0, room * len(filler) // length(" ".join(filler)))
    document = f"{facts}\n{' '.join(filler[:count])}\n\nList the codes again.\n"
    return RecallCheck(
        NAME,
        cases,
        lambda reply, case: reply.text == case.expected[0],
        in_rounds=False,
        may_retry=False,
        is_optional=True,
        document=document,
    )


def _digits(token: str) -> str:
    """Return the digits in a token's spelling. A byte such as <0x0A> has none."""
    return "" if token.startswith("<") else "".join(re.findall("[0-9]", token))
