"""Search a large pool of requests for damage that no check names.

Each request has a form, such as "translation", and a subject, such as "money". The pool is ranked
by drift, and the forms and subjects that the worst requests share become suspects. Among 64 groups
some will look bad by luck, so a suspect is reported only if fresh requests of its kind confirm it.
"""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any, NamedTuple

import numpy as np

from curlora.data.answers import word_f1
from curlora.data.examples import Example
from curlora.diff.results import FAR_DRIFT
from curlora.findings.wording import make_finding
from curlora.stats.intervals import estimate_per_token
from curlora.store.finding_records import Answers, Finding
from curlora.store.measurements import Drift

SEARCH_TOKENS = 8
"""How many tokens of each of the base model's answers the search measures."""
_USES = 6  # of each form, and of each subject
_FRESH = 12
_SHORTEST_ANSWER = 4  # tokens; after a bare "No", any further word gives a large drift a token
_MOST_SUSPECTS = 3


class Request(NamedTuple):
    """One request of the pool, and the names of the two groups that it belongs to."""

    example: Example
    form: str
    subject: str


@cache
def _grid() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "search.toml").read_text(encoding="utf-8"))


def search_pool() -> list[Request]:
    """Return the requests to search in, with every form and every subject equally often."""
    forms, subjects = _grid()["forms"], list(_grid()["subjects"].items())
    pool = []
    for use in range(_USES):
        for number, (form, wordings) in enumerate(forms.items()):
            subject, entries = subjects[(number + 5 * use) % len(subjects)]
            pool.append(Request(_example(wordings[0], entries[use % 3]), form, subject))
    return pool


def suspects(pool: Sequence[Request], drift: Drift) -> list[str]:
    """Return the groups whose drift is both large and over twice the pool's median, worst first.

    Args:
        pool: The requests that were searched.
        drift: A fine-tune's drift on each of them.
    """
    by_request = drift.kl / drift.tokens
    least = max(FAR_DRIFT, 2 * float(np.median(by_request)))
    means = {}
    for group in dict.fromkeys(name for each in pool for name in (each.form, each.subject)):
        means[group] = by_request[[group in (each.form, each.subject) for each in pool]].mean()
    worst = sorted(means, key=lambda group: -means[group])
    return [group for group in worst[:_MOST_SUSPECTS] if means[group] > least]


def fresh_requests(group: str, known_bad: Sequence[str] = ()) -> list[Example]:
    """Return requests of one group that share no wording and no entry with the search's.

    Args:
        group: The name of a form or of a subject.
        known_bad: Other suspects, which are avoided so that their damage is not put down to it.
    """
    random = Random(group)
    forms, subjects = (
        [each for name, each in table.items() if name == group]
        or [each for name, each in table.items() if name not in known_bad]
        for table in (_grid()["forms"], _grid()["subjects"])
    )
    every = [_example(form[1], entry) for form in forms for each in subjects for entry in each[3:]]
    return random.sample(every, _FRESH)


def confirmed(
    model: str, group: str, kl: np.ndarray, tokens: np.ndarray, answers: Sequence[Answers]
) -> Finding | None:
    """Return a `weak-spot` finding if a suspect's drift is large on the fresh requests too.

    Most of the answers must have changed as well. The model is broken if the whole 95% interval is
    above the limit, and has moved if only the estimate is.

    Args:
        model: The fine-tune's name.
        group: The suspect.
        kl: The summed drift on each fresh request.
        tokens: The number of tokens that each was measured on.
        answers: Each fresh request, with both models' answers.
    """
    if np.median(tokens) < _SHORTEST_ANSWER:
        return None
    drift = estimate_per_token(kl, tokens)
    changed = [row for row, each in enumerate(answers) if word_f1(each.tuned, each.base) < 0.5]
    if drift.value <= FAR_DRIFT or 2 * len(changed) < len(answers):
        return None
    what = f"requests about {group}" if group in _grid()["subjects"] else group
    evidence = (
        f"{model}: a search found it far from the base on {what}, and on {len(kl)} fresh ones its "
        f"drift is {drift.value:.2f}."
    )
    worst = [answers[row] for row in np.argsort(-kl / np.maximum(tokens, 1)) if row in changed]
    finding = make_finding("weak-spot", evidence, model)
    return finding.with_status("broken" if (drift.low or 0) > FAR_DRIFT else "moved", worst)


def _example(wording: str, entry: str) -> Example:
    return Example("0", (wording.format(entry),), "", "a request of the search")
