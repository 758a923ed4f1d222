"""Write a report's opening sentences: what each method learned and forgot, and the caveats."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from curlora.experiment.analysis.changes import change_of, describe_generality, describe_since_bare
from curlora.experiment.analysis.comparisons import UNTRAINED, Comparison
from curlora.experiment.analysis.metrics import log_perplexity_ratio
from curlora.experiment.analysis.study import MethodRuns
from curlora.experiment.report.report import Report
from curlora.experiment.report.upkeep import describe_latest_task
from curlora.findings.wording import format_count, format_magnitude, format_signed, join_words
from curlora.render.changes import Change
from curlora.render.tables import display_name
from curlora.stats.intervals import estimate, estimate_perplexity
from curlora.store.measurements import SHORT_CONTEXT

_PARTICIPLES = {"forgot": "forgotten", "fell": "fallen", "rose": "risen"}
# The size of change that gets the deepest colour, by scale.
_FULL_COLOUR = {"points": 0.15, "ratio": math.log(2), "plain": 0.5}
_MASKED = "An encoder's perplexity is the exponential of its masked-token loss, under fixed masks."
_UNMEASURED = (
    "General ability was not measured. For an encoder, that takes a checkpoint with its "
    "masked-token head, and a `perplexity` text."
)
_MIN_STRENGTH = 0.25  # the faintest colour that still shows which way a change went


class _Wording(NamedTuple):
    """The phrases from which a sentence about a change in score is built.

    Args:
        higher: What follows "It" if the score rose, such as "improved on the earlier tasks".
        lower: What follows "It" if the score fell.
        same: What follows "It" if the score stayed within a small bound.
        question: What follows "whether" if the test cannot tell, such as "it forgot".
    """

    higher: str
    lower: str
    same: str
    question: str


@dataclass(frozen=True)
class Claim:
    """One sentence about a method.

    Args:
        sentence: The sentence.
        figure: Its main number, which the page shows large.
        caption: What that number is.
        tone: "good" or "bad" if a test confirms the claim, "warning" for missing runs, or "plain".
        doubt: Why no test confirms it.
        strength: How large the change is, from 0 to 1. It sets the depth of the tone's colour.
    """

    sentence: str
    figure: str = ""
    caption: str = ""
    tone: str = "plain"
    doubt: str = ""
    strength: float = 1.0


@dataclass(frozen=True)
class MethodSummary:
    """The sentences about one method."""

    method: str
    claims: list[Claim]

    @property
    def text(self) -> str:
        """All the sentences, joined into one paragraph."""
        return " ".join(claim.sentence for claim in self.claims)


def describe_methods(report: Report) -> list[MethodSummary]:
    """Return the summary sentences for each method, with the sweeps' picks first.

    A control that finished and did not change is left out.
    """
    picked = {pick.method for pick in report.results.picks}
    methods = sorted(report.study.main_methods, key=lambda method: method.name not in picked)
    found = [
        MethodSummary(method.name, list(_claims(report, method)))
        for method in methods
        if not method.is_control
        or method.done != method.runs
        or report.comparisons("retention", method)
        or report.result(method).classes_seen
    ]
    return [summary for summary in found if summary.claims]


def opening(report: Report) -> list[str]:
    """Return what a report says first: what its latest task changed, and its sweeps' picks."""
    return [*describe_latest_task(report), *_describe_picks(report)]


def _describe_picks(report: Report) -> list[str]:
    """Return a sentence for each sweep that names its best setting."""
    return [
        f"Of {len(pick.dev_scores)} settings of {pick.family}, {pick.method} had the best "
        f"{display_name(pick.metric)} on held-out training rows, and stands for them here."
        for pick in report.results.picks
    ]


def list_caveats(report: Report) -> list[str]:
    """Return sentences that help to weigh the summaries, on the controls' scores and the seeds."""
    study = report.study
    found = []
    if not study.runs:
        return ["There are no runs yet."]
    averages = [
        f"{method.name} averages {average.value:.3f}"
        for method in study.main_methods
        if method.is_control and (average := study.metrics[method.name]["average_score"])
    ]
    if averages:
        found.append(f"A control leaves the model as it is, heads aside: {join_words(averages)}.")
    if report.manifest.model and report.manifest.model.is_encoder:
        found.append(_MASKED if report.manifest.texts else _UNMEASURED)
    seeds = {m.name: len({run.info.seed for run in m.shown}) for m in study.main_methods}
    single = [name for name, count in seeds.items() if count == 1]
    if len(single) == len(seeds):
        found.append("With one seed, seed variance is not included in the 95% intervals.")
    else:
        found.append(
            "The 95% intervals in the tables, and those for a method, cover the noise from "
            "examples and from seeds; those for these runs, from examples alone."
        )
        if single:
            names = join_words(single)
            found.append(f"For {names} there is one seed, so seed variance is not included.")
    if 2 in seeds.values():
        found.append("Two seeds say little about seed variance, so confirm a verdict with a third.")
    return found


def _claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield all the summary sentences about one method, in the order in which they are printed."""
    lost = Counter(run.info.status for run in method.runs if run.info.status != "done")
    if lost:
        statuses = join_words([f"{count} {status}" for status, count in lost.items()])
        done = len(method.done)
        rest = f"these figures are from the other {done}" if done else "none is done"
        yield Claim(
            f"Of {format_count(len(method.runs), 'run')}, {statuses}; {rest}.", tone="warning"
        )
    if method.done:
        yield from _all_classes_claims(report, method)
        yield from _learning_claims(report, method)
        yield from _retention_claims(report, method)
        yield from _worst_class_claims(report, method)
        yield from _perplexity_claims(report, method)
        yield from _no_control_claims(report, method)
        if method.done[0].has_start:
            yield Claim("Its baseline is the adapter in `start_from`, and not the bare model.")
            yield from map(Claim, describe_since_bare(method.done, attrgetter("last")))


def _all_classes_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield a sentence on a method's final accuracy over all classes, for each growing head."""
    steps = report.result(method).classes_seen
    for head in report.growing_heads:
        ends = {each.order: each for each in steps if each.head == head}.values()
        if ends:
            accuracy = fmean(end.accuracy.value for end in ends)
            classes = max(end.classes for end in ends)
            yield Claim(
                f"It ends at {accuracy:.3f} accuracy over all {classes:,} classes of {head}.",
                f"{accuracy:.3f}",
                f"accuracy over {classes:,} classes",
            )


def _learning_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield a sentence for each control on whether a method learned more than that control.

    Only the smallest gain gets a headline number, and a remark on whether other seeds would agree.
    """
    gains = [c for c in report.comparisons("learning", method) if c.task is None]
    least = min(gains, key=lambda gain: gain.estimate.value, default=None)
    for gain in gains:
        is_start = gain.against == UNTRAINED and method.done[0].has_start
        other = "the starting adapter" if is_start else gain.against
        verbs = [f"learned {how} {other}" for how in ("more than", "less than", "as much as")]
        wording = _Wording(verbs[0], verbs[1], verbs[2], f"it {verbs[0]}")
        claim = _score_claim(
            report, gain, wording, f"learned, over {other}", in_general=gain is least
        )
        yield claim if gain is least else Claim(claim.sentence)


def _no_control_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield a sentence with a method's average score, if there is no control to compare it with."""
    average = report.study.metrics[method.name]["average_score"]
    is_compared = any(c.task is None for c in report.comparisons("learning", method))
    if average and not (is_compared or method.is_control):
        yield Claim(
            f"It averages {average.value:.3f} at the end; without a finished `frozen` or `probe` "
            "control, nothing shows how much of that it learned.",
            f"{average.value:.3f}",
            "average score",
        )


def _retention_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield sentences on whether a method forgot earlier tasks, or changed on watched tasks."""
    changes = {change.task: change for change in report.comparisons("retention", method)}
    overall = changes.pop(None, None)
    watched = [c for task, c in changes.items() if task and report.study.tasks[task].train is None]
    earlier = [change for change in changes.values() if change not in watched]
    falls = (c for c in earlier if change_of(c, report.study).verdict == "lower")
    worst = min(falls, key=lambda fall: fall.estimate.value, default=None)
    mean = change_of(overall, report.study) if overall else None
    if mean and worst and mean.verdict != "lower":
        # A gain on one task must not hide the loss of another.
        wording = _Wording("", f"forgot part of {worst.task}", "", "")
        yield _score_claim(report, worst, wording, f"change on {worst.task}")
        yield Claim(f"The mean over the earlier tasks hides that ({mean.amount}).")
    elif overall:
        forgot = "forgot part of the earlier tasks" if overall.estimate.seeds == 1 else "forgot"
        wording = _Wording(
            "improved on the earlier tasks", forgot, "kept the earlier tasks", "it forgot"
        )
        yield _score_claim(report, overall, wording, "change on earlier tasks")
        if worst and len(earlier) > 1:
            amount = change_of(worst, report.study).amount
            yield Claim(f"The largest fall was on {worst.task} ({amount}).")
    elif method.is_joint:
        yield Claim("It trained on all tasks at once, so forgetting is not defined.")
    for change in watched:
        task = f"{change.task}, which is never trained"
        wording = _Wording(
            f"rose on {task}", f"fell on {task}", f"kept {task},", f"it changed on {task}"
        )
        yield _score_claim(report, change, wording, f"change on {change.task}")


def _worst_class_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield a sentence on the class whose recall fell most, which a task's mean score can hide.

    A class counts only if it fell by at least 10 points and by at least 3 rows.
    """
    fell = (c for c in report.classes(method) if c.change.value <= -0.1 and c.lost - c.gained >= 3)
    worst = next((each for each in fell if not each.was_overanswered), None)
    if worst:
        before, after = (f"{round(x * worst.rows, 1):g}" for x in (worst.before, worst.after))
        mean = " on average" if len(method.done) > 1 else ""
        yield Claim(
            f'The class that fell most was "{worst.name}" in {worst.task}: from {before} to '
            f"{after} of {worst.rows:,} rows right{mean}. The lost rows went most often to "
            f'"{next(iter(worst.went_to))}".'
        )


def _perplexity_claims(report: Report, method: MethodRuns) -> Iterator[Claim]:
    """Yield a claim for each text on how a method changed its perplexity from start to end."""
    for ratio in report.comparisons("perplexity", method):
        text = ratio.task or ""
        change = change_of(ratio, report.study)
        subject = report.perplexity_name.capitalize()
        if len(report.manifest.texts) > 1:
            subject += f" of {text}"
        before, after = (
            format_magnitude(found.value)
            for stage in (0, "final")
            if (found := estimate_perplexity(method.done, text, stage))
        )
        direction = change.verdict.removeprefix("maybe ")
        verb = {"higher": "rose", "lower": "fell"}.get(direction, "went")
        if change.verdict.startswith("maybe"):
            verb = f"may have {_PARTICIPLES[verb]}"
        sentence = f"{subject} {verb} from {before} to {after}"
        seeds = len(change.by_seed)
        if before == after:
            sentence = f"{subject} stayed at {before}."
        elif seeds > 1 and change.is_unanimous and not change.doubt:
            all_runs = _all_runs_phrase(report, seeds).lower()
            sentence += f"; {all_runs} {verb}: by {change.each_seed}."
        else:
            details = [change.amount, _by_seed_phrase(change)]
            if change.verdict in ("within", "not detectable"):
                details.append(change.doubt)
            sentence += f" ({'; '.join(filter(None, details))})."
        sentences = [sentence]
        if before != after:
            sentences.append(describe_generality(ratio, report.study))
            short = estimate(method.done, partial(log_perplexity_ratio, text=text, short=True))
            if short:
                factor = format_magnitude(short.exp().value)
                sentences.append(
                    f"On the first {SHORT_CONTEXT} tokens of each window, it is {factor} times."
                )
        yield Claim(
            " ".join(filter(None, sentences)),
            f"\N{MULTIPLICATION SIGN}{format_magnitude(ratio.estimate.value)}",
            subject[0].lower() + subject[1:],
            {"higher": "bad", "lower": "good"}.get(change.verdict, "plain"),
            "" if before == after else change.doubt,
            _colour_strength(change),
        )


def _score_claim(
    report: Report, comparison: Comparison, wording: _Wording, caption: str, in_general: bool = True
) -> Claim:
    """Return the `Claim` for one comparison of scores, with its sentence, number and tone.

    The sentence says what happened in these runs. With `in_general`, a second one may say whether
    that holds for the method with other seeds.
    """
    change = change_of(comparison, report.study)
    value = comparison.estimate.value
    sentence = _describe_change(report, change, wording)
    if in_general:
        sentence += f" {describe_generality(comparison, report.study)}"
    in_points = change.scale == "points"
    figure = f"{format_signed(100 * value, 1)} pts" if in_points else format_signed(value, 3)
    tone = {"higher": "good", "lower": "bad"}.get(change.verdict, "plain")
    return Claim(sentence.strip(), figure, caption, tone, change.doubt, _colour_strength(change))


def _describe_change(report: Report, change: Change, wording: _Wording) -> str:
    """Return a sentence with a change's verdict and size, built from the phrases in `wording`."""
    verdict = change.verdict
    seeds = len(change.by_seed)
    did = wording.higher if verdict.endswith("higher") else wording.lower
    amount = "; ".join(filter(None, [change.amount, _by_seed_phrase(change)]))
    if verdict in ("higher", "lower") and seeds > 1 and change.is_unanimous:
        return f"{_all_runs_phrase(report, seeds)} {did}: {change.each_seed}."
    if verdict in ("higher", "lower"):
        return f"{'On average, it' if seeds > 1 else 'It'} {did} ({amount})."
    if verdict.startswith("maybe"):
        verb, space, rest = did.partition(" ")
        return f"It may have {_PARTICIPLES.get(verb, verb)}{space}{rest} ({amount})."
    return {
        "within": f"It {wording.same} to {change.bound} ({change.amount}).",
        "mixed": f"The runs differ on whether {wording.question} ({amount}).",
        "untested": f"There is no telling whether {wording.question} ({amount}).",
        "not detectable": f"There are too few rows to tell whether {wording.question} ({amount}); "
        f"{change.enough} would.",
    }[verdict]


def _all_runs_phrase(report: Report, seeds: int) -> str:
    """Return a phrase such as "Both runs", or "All 3 seeds" if there are several task orders."""
    noun = "runs" if len(report.study.orders) == 1 else "seeds"
    return f"Both {noun}" if seeds == 2 else f"All {seeds} {noun}"


def _by_seed_phrase(change: Change) -> str:
    """Return a phrase such as "by seed, -1 and +3 points", or "" with fewer than two seeds."""
    return f"by seed, {change.signed_seeds}" if len(change.by_seed) > 1 else ""


def _colour_strength(change: Change) -> float:
    """Return the depth of a change's colour on the page, from `_MIN_STRENGTH` up to 1."""
    value = change.test.estimate.value
    size = abs(math.log(value or 1e-9) if change.scale == "ratio" else value)
    return _MIN_STRENGTH + (1 - _MIN_STRENGTH) * min(1.0, size / _FULL_COLOUR[change.scale])
