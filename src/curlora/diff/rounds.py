"""Score many checks side by side, so that a local model writes their replies in one batch.

A check is asked in rounds, and what it asks next depends on the replies so far. So each check is
scored by a generator, which yields a `Round`, is sent its replies, and returns the scores.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from curlora.diff.check import Case, Check
from curlora.diff.checks.long_context import RecallCheck
from curlora.diff.requests import CachedRequests
from curlora.progress import Progress
from curlora.targets.local import LocalTarget
from curlora.targets.reply_batch import ReplyBatch
from curlora.targets.servers.connection import RefusedError
from curlora.targets.target import Reply, ReplyRequest

_Result = TypeVar("_Result")


class Round(NamedTuple):
    """Some of a check's cases to ask, with `more_tokens` added to the check's limit."""

    check: Check
    cases: Sequence[Case]
    more_tokens: int = 0

    @property
    def request(self) -> ReplyRequest:
        """What the model is asked."""
        check = self.check
        prompts = [case.as_prompt() for case in self.cases]
        tokens = check.max_tokens + self.more_tokens
        return ReplyRequest(prompts, tokens, check.stop, "thinking" in check.needs)


Asking = Generator[Round, list[Reply], _Result]


def ask_all(
    requests: CachedRequests, checks: Mapping[str, Asking[_Result]]
) -> tuple[dict[str, _Result], dict[str, str]]:
    """Ask a model every round of some checks.

    Args:
        requests: Asks the model, or finds its replies in the cache.
        checks: The generator that scores each check, by the check's name.
    Returns:
        What each generator returned and, for each check that a server refused, the reason.
    """
    if isinstance(requests.target, LocalTarget) and len(checks) > 1:
        return _ask_side_by_side(requests, ReplyBatch(requests.target), checks), {}
    results, refusals = {}, {}
    for name, asking in checks.items():
        try:
            asked = next(asking)
            while True:
                asked = asking.send(_replies(requests, asked))
        except StopIteration as end:
            results[name] = end.value
        except RefusedError as error:
            refusals[name] = error.reason
    return results, refusals


def _ask_side_by_side(
    requests: CachedRequests, batch: ReplyBatch, checks: Mapping[str, Asking[_Result]]
) -> dict[str, _Result]:
    """Keep one round of each check in the batch, until all the checks are scored."""
    results = {}
    waiting: dict[str, Round] = {}
    sizes = {
        part.name: len(part.cases) * part.max_tokens
        for part in requests.suite.scored
        if isinstance(part, Check) and part.name in checks
    }
    quiet = replace(requests, progress=Progress())  # one bar stands for all the checks

    def go_on(name: str, replies: list[Reply] | None) -> None:
        """Send a check its replies, if any, and go on until it ends or has to wait for a round."""
        asking = checks[name]
        try:
            asked = next(asking) if replies is None else asking.send(replies)
            while isinstance(asked.check, RecallCheck) or quiet.has_replies(name, asked.request):
                asked = asking.send(_replies(quiet, asked))
        except StopIteration as end:
            results[name] = end.value
            advance(sizes[name])
        else:
            waiting[name] = asked
            batch.add(name, asked.request)

    title = f"{requests.target.name}: score the checks"
    with requests.progress.activity(title, sum(sizes.values())) as advance:
        for name in checks:
            go_on(name, None)
        while waiting:
            name, replies = batch.finish_one()
            quiet.keep_replies(name, waiting.pop(name).request, replies)
            go_on(name, replies)
    return results


def _replies(requests: CachedRequests, asked: Round) -> list[Reply]:
    """Return the replies to one round, from the cache or else from the model."""
    check = asked.check
    if isinstance(check, RecallCheck):
        return requests.recall(check, asked.cases)
    return requests.generate(check.name, f"score {check.name}", asked.request)
