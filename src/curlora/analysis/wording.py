"""The wording that findings and reports share: remedies, lists and number formats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from curlora.store.types import Finding

REMEDIES = {
    "diverged": "Lower the learning rate, or set `max_grad_norm`.",
    "runs-missing": "Run the same command again to finish them.",
    "scores-outdated": "Run the same command again: it scores anew, and trains nothing.",
    "other-base": "Unless these are one model, the scores are not the adapter's own. Set `model` "
    "to the one that it was trained on.",
    "out-of-order": "What was learned would count as forgotten. Give the Trainer's folder, or the "
    "pattern in quotes, to take them in step order.",
    "answer-in-input": "The score would measure copying. Take the column out of the input.",
    "single-class-eval": "Use `sample: balanced`, or evaluation rows of every class.",
    "train-eval-overlap": "Their scores may show memory, not skill. Remove them from one side.",
    "class-never-trained": "Add training rows, or correct `labels` and `classes`.",
    "reads-padding": "Use `readout: last_token`.",
    "warmup-never-ends": "Lower the warm-up, or train for more steps.",
    "constant-predictor": "Such a score measures only the class balance. If it is so from the "
    "start, train longer; if it comes later, the task was lost.",
    "not-above-majority": "Forgetting cannot be seen on a task that was never learned. Train "
    "longer or at a higher rate, or evaluate on more rows.",
    "no-gain-over-frozen": "An adapter that learns nothing beyond a head has nothing to forget. "
    "Raise its learning rate or rank, or evaluate on more rows and seeds.",
    "selected-on-eval": "The best of them is flattered by luck. Set `dev` and `select` to choose "
    "on held-out training rows.",
    "mixed-scales": "Read each task's own score.",
    "replies-cut-short": "A reply that is cut short loses points. Raise `max_new_tokens`, unless "
    "the model only fails to stop.",
    "inputs-truncated": "Raise `max_length` if what is cut matters.",
    "eval-too-small": "Only large differences can be detected. Evaluate on more rows.",
    "partial-perplexity": "It cannot be set beside a figure for the whole text. For that, remove "
    "`perplexity.max_tokens`.",
}
"""Each finding's stable code and its remedy. Reports list them in this order, gravest first."""


@dataclass(frozen=True)
class FindingGroup:
    """The findings with one code, so that their remedy is given once."""

    code: str
    evidence: list[str]
    remedy: str


def make_finding(
    code: str, evidence: str, method: str | None = None, task: str | None = None
) -> Finding:
    """Return a finding whose message is the evidence and then the code's remedy."""
    return Finding(code=code, method=method, task=task, message=f"{evidence} {REMEDIES[code]}")


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Group the findings by code, gravest first."""
    groups = {code: FindingGroup(code, [], remedy) for code, remedy in REMEDIES.items()}
    for finding in findings:
        group = groups.setdefault(finding.code, FindingGroup(finding.code, [], ""))
        group.evidence.append(finding.message.removesuffix(group.remedy).strip())
    return [group for group in groups.values() if group.evidence]


def join_words(words: Sequence[str]) -> str:
    """Join words as "a, b and c"."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def format_count(count: int, noun: str) -> str:
    """Format a count as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_signed(value: float, digits: int) -> str:
    """Format a change with its sign, or without one if it rounds to zero."""
    return f"{value:+.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def format_magnitude(value: float) -> str:
    """Format a perplexity or a ratio of two, with an extra digit near 1."""
    if abs(value - 1) < 0.1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 1e6 else f"{value:.1e}"
