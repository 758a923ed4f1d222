"""Every finding's stable code and its remedy."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from curlora.records.types import Finding

REMEDIES = {
    "diverged": "Lower the learning rate, or set `max_grad_norm`.",
    "runs-missing": "Run the same command again to finish them.",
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
    "inputs-truncated": "Raise `max_length` if what is cut matters.",
    "eval-too-small": "Only large differences can be detected. Evaluate on more rows.",
    "partial-perplexity": "It cannot be set beside a figure for the whole text. For that, remove "
    "`perplexity.max_tokens`.",
}
"""The gravest first, which is the order in a report."""


def finding(
    code: str, evidence: str, method: str | None = None, task: str | None = None
) -> Finding:
    return Finding(code=code, method=method, task=task, message=f"{evidence} {REMEDIES[code]}")


@dataclass(frozen=True)
class FindingGroup:
    code: str
    evidence: list[str]
    remedy: str


def grouped(findings: Iterable[Finding]) -> list[FindingGroup]:
    """The findings by code, with each remedy given once."""
    evidence: dict[str, list[str]] = defaultdict(list, {code: [] for code in REMEDIES})
    for found in findings:
        evidence[found.code].append(
            found.message.removesuffix(REMEDIES.get(found.code, "")).strip()
        )
    return [
        FindingGroup(code, lines, REMEDIES.get(code, ""))
        for code, lines in evidence.items()
        if lines
    ]
