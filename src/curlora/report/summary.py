"""Write a report's opening sentences: what each method learned and forgot, and the caveats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from curlora.analysis.comparisons import Comparison
from curlora.analysis.intervals import estimate_perplexity
from curlora.analysis.study import MethodRuns
from curlora.analysis.wording import format_count, format_magnitude, format_signed, join_words
from curlora.report.report import Report
from curlora.report.tables import display_name

_CHANGE_VERBS = {
    "higher": "rose",
    "lower": "fell",
    "maybe higher": "may have risen",
    "maybe lower": "may have fallen",
}
_LEARNING_VERBS = {
    "higher": "learned more than",
    "lower": "learned less than",
    "maybe higher": "may have learned more than",
    "maybe lower": "may have learned less than",
    "not detectable": "showed no detectable gain over",
    "untested": "could not be tested against",
}
_RETENTION_OPENINGS = {
    "lower": "It forgot part of the earlier tasks",
    "higher": "It improved on the earlier tasks",
    "maybe lower": "It may have forgotten part of the earlier tasks",
    "maybe higher": "It may have improved on the earlier tasks",
    "untested": "It changed on the earlier tasks",
    "not detectable": "It showed no detectable forgetting on average",
}


@dataclass(frozen=True)
class Claim:
    """One sentence about a method.

    Args:
        sentence: The sentence.
        figure: Its main number, which the page shows large.
        caption: What that number is.
        tone: "good" or "bad" if a test confirms the claim, "warning" for missing runs, or "plain".
        doubt: Why no test confirms it.
    """

    sentence: str
    figure: str = ""
    caption: str = ""
    tone: str = "plain"
    doubt: str = ""


@dataclass(frozen=True)
class MethodSummary:
    """The sentences about one method."""

    method: str
    claims: list[Claim]

    @property
    def text(self) -> str:
        return " ".join(claim.sentence for claim in self.claims)


def describe_methods(report: Report) -> list[MethodSummary]:
    """Summarise each method, picks first, leaving out finished controls that did not change."""
    picked = {pick.method for pick in report.results.picks}
    methods = sorted(report.study.main_methods, key=lambda method: method.name not in picked)
    found = [
        MethodSummary(method.name, list(_claims(report, method)))
        for method in methods
        if not method.is_control
        or method.done != method.runs
        or report.comparisons("retention", method)
    ]
    return [summary for summary in found if summary.claims]


def describe_picks(report: Report) -> list[str]:
    """Return a sentence for each sweep that names its best setting."""
    return [
        f"Of {len(pick.dev_scores)} settings of {pick.family}, {pick.method} had the best "
        f"{display_name(pick.metric)} on held-out training rows, and stands for them here."
        for pick in report.results.picks
    ]


def list_caveats(report: Report) -> list[str]:
    """Return what a reader needs to weigh the summaries: the controls' scores and the seeds."""
    study, found = report.study, []
    if not study.runs:
        return ["There are no runs yet."]
    averages = [
        f"{method.name} averages {average.value:.3f}"
        for method in study.main_methods
        if method.is_control and (average := study.metrics[method.name]["average_score"])
    ]
    if averages:
        found.append(f"A control leaves the model as it is, heads aside: {join_words(averages)}.")
    seeds = {m.name: len({run.info.seed for run in m.shown}) for m in study.main_methods}
    single = [name for name, count in seeds.items() if count == 1]
    if len(single) == len(seeds):
        found.append("With one seed, seed variance is not included in the 95% intervals.")
    else:
        found.append("The 95% intervals cover the noise from examples and from seeds.")
        if single:
            names = join_words(single)
            found.append(f"For {names} there is one seed, so seed variance is not included.")
    if 2 in seeds.values():
        found.append("Two seeds say little about seed variance, so confirm a verdict with a third.")
    if any(comparison.verdict == "not detectable" for comparison in report.results.comparisons):
        found.append("A difference that is not detectable may still lie anywhere in its interval.")
    return found


def _claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    if lost := Counter(run.info.status for run in method.runs if run.info.status != "done"):
        fates = join_words([f"{count} {status}" for status, count in lost.items()])
        done = len(method.done)
        rest = f"these figures are from the other {done}" if done else "none is done"
        yield Claim(f"Of {format_count(len(method.runs), 'run')}, {fates}; {rest}.", tone="warning")
    if method.done:
        yield from _learning(report, method)
        yield from _retention(report, method)
        yield from _perplexity(report, method)


def _learning(report: Report, method: MethodRuns) -> Iterator[Claim]:
    if gains := [c for c in report.comparisons("learning", method) if c.task is None]:
        clauses = [
            f"{_LEARNING_VERBS[c.hedged_verdict]} {c.against} ({_amount(report, c)})" for c in gains
        ]
        least = min(gains, key=lambda gain: gain.estimate.value)
        yield _claim(report, f"It {join_words(clauses)}.", least, f"learned, over {least.against}")
    elif (average := report.study.metrics[method.name]["average_score"]) and not method.is_control:
        yield Claim(
            f"It averages {average.value:.3f} at the end; without a finished `frozen` or `probe` "
            "control, nothing shows how much of that it learned.",
            f"{average.value:.3f}",
            "average score",
        )


def _retention(report: Report, method: MethodRuns) -> Iterator[Claim]:
    changes = {change.task: change for change in report.comparisons("retention", method)}
    if overall := changes.pop(None, None):
        sentence = f"{_RETENTION_OPENINGS[overall.hedged_verdict]} ({_amount(report, overall)})."
        yield _claim(report, sentence, overall, "change on earlier tasks")
    elif method.is_joint:
        yield Claim("It trained on all tasks at once, so forgetting is not defined.")

    watched = [c for task, c in changes.items() if task and report.study.tasks[task].train is None]
    falls = [c for c in changes.values() if c.verdict == "lower" and c not in watched]
    if falls and len(changes) - len(watched) > 1:
        worst = min(falls, key=lambda fall: fall.estimate.value)
        yield Claim(f"The largest fall was on {worst.task} ({_amount(report, worst)}).")
    for change in watched:
        otherwise = "moved" if change.verdict == "untested" else "showed no detectable change"
        verb = _CHANGE_VERBS.get(change.hedged_verdict, otherwise)
        sentence = (
            f"On {change.task}, which is never trained, it {verb} from the untrained model "
            f"({_amount(report, change)})."
        )
        yield _claim(report, sentence, change, f"change on {change.task}")


def _perplexity(report: Report, method: MethodRuns) -> Iterator[Claim]:
    for ratio in report.comparisons("perplexity", method):
        text = ratio.task or ""
        subject = "Perplexity" if len(report.manifest.texts) == 1 else f"Perplexity of {text}"
        before, after = (
            format_magnitude(found.value)
            for stage in (0, "final")
            if (found := estimate_perplexity(method.done, text, stage))
        )
        verb = _CHANGE_VERBS.get(ratio.hedged_verdict, "went")
        doubt = ", no detectable change" if ratio.hedged_verdict == "not detectable" else ""
        sentence = f"{subject} {verb} from {before} to {after}{doubt} ({ratio.describe(False)})."
        yield Claim(
            f"{subject} stayed at {before}." if ratio.estimate.value == 1 else sentence,
            f"\N{MULTIPLICATION SIGN}{format_magnitude(ratio.estimate.value)}",
            subject[0].lower() + subject[1:],
            {"higher": "bad", "lower": "good"}.get(ratio.verdict, "plain"),
            "" if ratio.estimate.value == 1 else _doubt(ratio),
        )


def _claim(report: Report, sentence: str, comparison: Comparison, caption: str) -> Claim:
    """Return a claim whose figure, tone and doubt come from a comparison of scores."""
    value, in_points = comparison.estimate.value, report.study.is_proportion(comparison.task)
    figure = f"{format_signed(100 * value, 1)} pts" if in_points else format_signed(value, 3)
    tone = {"higher": "good", "lower": "bad"}.get(comparison.verdict, "plain")
    return Claim(sentence, figure, caption, tone, _doubt(comparison))


def _amount(report: Report, comparison: Comparison) -> str:
    return comparison.describe(in_points=report.study.is_proportion(comparison.task))


def _doubt(comparison: Comparison) -> str:
    """Return why a comparison's claim is unconfirmed, or an empty string if it is confirmed."""
    if comparison.hedged_verdict.startswith("maybe"):
        return "not confirmed"
    return "" if comparison.verdict in ("higher", "lower") else comparison.verdict
