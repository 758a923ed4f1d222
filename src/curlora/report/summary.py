"""The answer, in a few plain sentences."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from curlora.analysis import intervals
from curlora.analysis.comparisons import (
    Comparison,
    amount,
    counted,
    listed,
    magnitude,
    reading,
    signed,
)
from curlora.analysis.study import MethodRuns
from curlora.report.report import Report
from curlora.report.tables import spoken

_MOVES = {
    "higher": "rose",
    "lower": "fell",
    "maybe higher": "may have risen",
    "maybe lower": "may have fallen",
}


@dataclass(frozen=True)
class Claim:
    sentence: str
    figure: str = ""
    """The sentence's main number, for the page to show large."""
    caption: str = ""
    tone: str = "plain"
    """`good` or `bad` if a test bears the claim out; `warning` for runs that are missing."""
    doubt: str = ""
    """Why no test bears it out."""


@dataclass(frozen=True)
class Answer:
    method: str
    claims: list[Claim]

    @property
    def text(self) -> str:
        return " ".join(claim.sentence for claim in self.claims)


def answers(report: Report) -> list[Answer]:
    """One for each method, leaving out controls that stayed as they were."""
    picked = {pick.method for pick in report.results.picks}
    leading = sorted(report.study.leading, key=lambda method: method.name not in picked)
    found = [
        Answer(method.name, [*_state(method), *_claims(report, method)])
        for method in leading
        if not method.is_control
        or method.done != method.runs
        or report.comparisons("retention", method)
    ]
    return [answer for answer in found if answer.claims]


def picks(report: Report) -> list[str]:
    return [
        f"Of {len(pick.dev_scores)} settings of {pick.family}, {pick.method} had the best "
        f"{spoken(pick.metric)} on held-out training rows, and stands for them here."
        for pick in report.results.picks
    ]


def caveats(report: Report) -> list[str]:
    """What a reader needs to weigh the answers."""
    study, found = report.study, []
    if not study.runs:
        return ["There are no runs yet."]
    averages = [
        f"{method.name} averages {average.value:.3f}"
        for method in study.leading
        if method.is_control and (average := study.metrics[method.name]["average_score"])
    ]
    if averages:
        found.append(f"A control leaves the model as it is, heads aside: {listed(averages)}.")
    seeds = {m.name: len({run.info.seed for run in m.shown}) for m in study.leading}
    single = [name for name, count in seeds.items() if count == 1]
    if len(single) == len(seeds):
        found.append("With one seed, seed variance is not included in the 95% intervals.")
    else:
        found.append("The 95% intervals cover the noise from examples and from seeds.")
        if single:
            found.append(
                f"For {listed(single)} there is one seed, so seed variance is not included."
            )
    if 2 in seeds.values():
        found.append("Two seeds say little about seed variance, so confirm a verdict with a third.")
    if any(comparison.verdict == "not detectable" for comparison in report.results.comparisons):
        found.append("A difference that is not detectable may still lie anywhere in its interval.")
    return found


def _state(method: MethodRuns) -> Iterator[Claim]:
    lost = Counter(run.info.status for run in method.runs if run.info.status != "done")
    if lost:
        fates = listed([f"{count} {status}" for status, count in lost.items()])
        rest = (
            f"these figures are from the other {len(method.done)}"
            if method.done
            else "none is done"
        )
        yield Claim(f"Of {counted(len(method.runs), 'run')}, {fates}; {rest}.", tone="warning")


def _claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    if method.done:
        yield from _learning(report, method)
        yield from _retention(report, method)
        yield from _perplexity(report, method)


def _learning(report: Report, method: MethodRuns) -> Iterator[Claim]:
    study = report.study
    gains = [c for c in report.comparisons("learning", method) if c.task is None]
    if gains:
        verbs = {
            "higher": "learned more than",
            "lower": "learned less than",
            "maybe higher": "may have learned more than",
            "maybe lower": "may have learned less than",
            "not detectable": "showed no detectable gain over",
            "untested": "could not be tested against",
        }
        clauses = [
            f"{verbs[reading(gain)]} {gain.against} ({amount(gain, study.is_share())})"
            for gain in gains
        ]
        least = min(gains, key=lambda gain: gain.estimate.value)
        yield _claim(report, f"It {listed(clauses)}.", least, f"learned, over {least.against}")
    elif (average := study.metrics[method.name]["average_score"]) and not method.is_control:
        yield Claim(
            f"It averages {average.value:.3f} at the end; without a finished `frozen` or `probe` "
            "control, nothing shows how much of that it learned.",
            f"{average.value:.3f}",
            "average score",
        )


def _retention(report: Report, method: MethodRuns) -> Iterator[Claim]:
    study = report.study
    changes = {change.task: change for change in report.comparisons("retention", method)}
    if overall := changes.pop(None, None):
        opening = {
            "lower": "It forgot part of the earlier tasks",
            "higher": "It improved on the earlier tasks",
            "maybe lower": "It may have forgotten part of the earlier tasks",
            "maybe higher": "It may have improved on the earlier tasks",
            "untested": "It changed on the earlier tasks",
        }.get(reading(overall), "It showed no detectable forgetting on average")
        sentence = f"{opening} ({amount(overall, study.is_share())})."
        yield _claim(report, sentence, overall, "change on earlier tasks")
    elif method.is_joint:
        yield Claim("It trained on all tasks at once, so forgetting is not defined.")

    watched = [c for task, c in changes.items() if task and study.tasks[task].train is None]
    falls = [c for c in changes.values() if c.verdict == "lower" and c not in watched]
    if falls and len(changes) - len(watched) > 1:
        worst = min(falls, key=lambda fall: fall.estimate.value)
        yield Claim(
            f"The largest fall was on {worst.task} ({amount(worst, study.is_share(worst.task))})."
        )
    for change in watched:
        verb = {**_MOVES, "untested": "moved"}.get(reading(change), "showed no detectable change")
        sentence = (
            f"On {change.task}, which is never trained, it {verb} from the untrained model "
            f"({amount(change, study.is_share(change.task))})."
        )
        yield _claim(report, sentence, change, f"change on {change.task}")


def _perplexity(report: Report, method: MethodRuns) -> Iterator[Claim]:
    for ratio in report.comparisons("perplexity", method):
        text = ratio.task or ""
        subject = "Perplexity" if len(report.manifest.texts) == 1 else f"Perplexity of {text}"
        before, after = (
            magnitude(found.value)
            for stage in (0, "final")
            if (found := intervals.perplexity(method.done, text, stage))
        )
        verb = _MOVES.get(reading(ratio), "went")
        doubt = ", no detectable change" if reading(ratio) == "not detectable" else ""
        sentence = f"{subject} {verb} from {before} to {after}{doubt} ({amount(ratio, False)})."
        yield Claim(
            f"{subject} stayed at {before}." if ratio.estimate.value == 1 else sentence,
            f"\N{MULTIPLICATION SIGN}{magnitude(ratio.estimate.value)}",
            subject[0].lower() + subject[1:],
            {"higher": "bad", "lower": "good"}.get(ratio.verdict, "plain"),
            "" if ratio.estimate.value == 1 else _doubt(ratio),
        )


def _claim(report: Report, sentence: str, comparison: Comparison, caption: str) -> Claim:
    value, in_points = comparison.estimate.value, report.study.is_share(comparison.task)
    figure = f"{signed(100 * value, 1)} pts" if in_points else signed(value, 3)
    tone = {"higher": "good", "lower": "bad"}.get(comparison.verdict, "plain")
    return Claim(sentence, figure, caption, tone, _doubt(comparison))


def _doubt(comparison: Comparison) -> str:
    if reading(comparison).startswith("maybe"):
        return "not confirmed"
    return "" if comparison.verdict in ("higher", "lower") else comparison.verdict
