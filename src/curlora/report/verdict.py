"""`curlora gate` in the terminal: a plain line for each limit, for a CI log to keep."""

from rich.console import Console

from curlora.analysis.gate import Check, Verdict


def print_verdict(console: Console, verdict: Verdict) -> None:
    for check in verdict.checks:
        console.print(f"{'ok  ' if check.passed else 'FAIL'}  {_line(check)}", soft_wrap=True)
    if any(check.estimate and check.estimate.seeds == 1 for check in verdict.checks):
        console.print("With one seed, the intervals leave out the variance between seeds.")
    broken = sum(not check.passed for check in verdict.checks)
    outcome = f"fails {broken} of {len(verdict.checks)} checks" if broken else "passes"
    console.print(f"{verdict.method} {outcome}.")


def _line(check: Check) -> str:
    if (found := check.estimate) is None:
        return f"{check.subject}: {check.problem}"
    has_interval = found.low is not None and found.high is not None
    interval = (
        f"95% interval {found.low:.4f} to {found.high:.4f}" if has_interval else "no interval"
    )
    return f"{check.subject} is {found.value:.4f} ({interval}); it must be {check.limit}"
