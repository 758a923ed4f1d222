"""`curlora gate`."""

from typing import Annotated

from typer import Exit, Option

from curlora.cli import options
from curlora.errors import InputError


def gate(
    folder: options.Folder,
    max_drop: Annotated[
        float | None, Option(metavar="X", help="The most that any one task's score may fall.")
    ] = None,
    max_perplexity_ratio: Annotated[
        float | None, Option(metavar="X", help="The most that perplexity may grow, as a factor.")
    ] = None,
    min_scores: Annotated[
        list[str] | None,
        Option(
            "--min-score", metavar="TASK=X", help="The least that a task may score. Repeatable."
        ),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="DIR|STAGE", help="The baseline: a run folder, or a stage.")
    ] = None,
    method: options.OneMethod = None,
    seed: Annotated[int | None, Option(metavar="N", help="By default the mean of all.")] = None,
    order: options.OneOrder = None,
    stage: options.StageName = None,
) -> None:
    """A release gate: exit with 3 if a limit is broken, or cannot be shown to hold."""
    from curlora.api import gate as api
    from curlora.report.console import stdout
    from curlora.report.terminal import print_verdict

    verdict = api.gate(
        folder,
        max_drop=max_drop,
        max_perplexity_ratio=max_perplexity_ratio,
        min_scores=_by_task(min_scores or []),
        against=against,
        method=method,
        seed=seed,
        order=order,
        stage=stage,
    )
    print_verdict(stdout(), verdict)
    if not verdict.passed:
        raise Exit(3)


def _by_task(assignments: list[str]) -> dict[str, float]:
    scores = {}
    for assignment in assignments:
        task, _, value = assignment.rpartition("=")
        try:
            least = float(value if task else "")
        except ValueError:
            raise InputError(f"--min-score {assignment}: write it as TASK=0.8.") from None
        if task in scores:
            raise InputError(f"--min-score: {task} is given twice. Give it once.")
        scores[task] = least
    return scores
