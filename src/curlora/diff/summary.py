"""Put a diff into sentences, for every output format."""

from curlora.diff.reasons import FELL_ON
from curlora.diff.results import RULE, CheckResult, Diff, DriftResult, ModelDiff
from curlora.findings.wording import join_words
from curlora.render.changes import Change
from curlora.render.tables import display_name
from curlora.stats.intervals import Estimate
from curlora.stats.paired import PROPORTIONS
from curlora.stats.paired_test import PairedTest
from curlora.store.diff_records import DiffInfo

_MAX_NAMED = 4  # fallen checks that a sentence lists
_FEW_ROWS = 10  # no fall can be confirmed on fewer, so none is vouched for


def focus(diff: Diff) -> ModelDiff:
    """Return the model to show in detail: the last one measured, which would be shipped."""
    measured = [model for model in diff.models if model.status != "unmeasured"]
    return (measured or diff.models)[-1]


def describe_model(model: ModelDiff) -> str:
    """Return a sentence with the verdict on one model, and one for each of its tasks."""
    if model.status == "unmeasured":
        return f"{model.name} is not measured yet. Run the same command again."
    drift = max(model.drift, key=lambda each: each.kl.value, default=None)
    size = f" (drift {format_nats(drift.kl.value)})" if drift else ""
    other, _ = model.sides
    if model.status == "broken":
        sentence = f"{model.name} is broken: {'; '.join(harms(model))}{size}"
    elif model.status == "inconclusive":
        sentence = f"{model.name} is inconclusive: {'; '.join(harms(model))}{size}"
    elif model.classes:
        sentence = f"{model.name} shows no detectable fall on any of {len(model.classes):,} classes"
    elif model.status == "moved":
        how = [reason.summary for reason in model.reasons if reason.cause != "drift"]
        why = f": {'; '.join(dict.fromkeys(how[:_MAX_NAMED]))}" if how else ""
        sentence = (
            f"{model.name} has moved from the {other}{size}, with {_describe_checks(model)}{why}"
        )
    elif drift:
        sentence = (
            f"{model.name} is intact: it is close to the {other}{size}, with "
            f"{_describe_checks(model)}"
        )
    else:
        sentence = f"{model.name} shows {_describe_checks(model)}"
    return " ".join([f"{sentence}.", *map(_task_sentence, model.tasks)])


def harms(model: ModelDiff) -> list[str]:
    """Return a phrase for each reason that gives a model its status, such as "it no longer stops".

    The checks that fell share one phrase, and drift has one only if there is no other.
    """
    summaries = [
        r.summary for r in model.reasons if r.status == model.status and r.cause != "drift"
    ]
    fallen = [each.removeprefix(FELL_ON) for each in summaries if each.startswith(FELL_ON)]
    phrases = [each for each in dict.fromkeys(summaries) if not each.startswith(FELL_ON)][
        :_MAX_NAMED
    ]
    if len(fallen) > _MAX_NAMED:
        fallen = [*fallen[:_MAX_NAMED], f"{len(fallen) - _MAX_NAMED} more"]
    if fallen:
        phrases.append(FELL_ON + join_words(fallen))
    return phrases or [reason.summary for reason in model.reasons[:1]]


def describe_not_measured(diff: Diff) -> str:
    """Return the sentence that says what the verdicts do not cover, or ""."""
    return f"Not looked at: {'; '.join(diff.not_measured)}." if diff.not_measured else ""


def describe_sound_checks(model: ModelDiff) -> str:
    """Return the sentence that lists the checks which the brief table leaves out, or ""."""
    names = [
        c.name for c in model.checks if c.base_can and not is_notable(c) and c.rows >= _FEW_ROWS
    ]
    return f"No detectable fall on {join_words(names)}." if names else ""


def is_notable(check: CheckResult) -> bool:
    """Return whether a result needs a row in the brief table, because it is the user's or fell."""
    return check.kind != "check" or change_of(check).verdict in ("lower", "maybe lower")


def _describe_checks(model: ModelDiff) -> str:
    """Return a phrase that sums up the checks and benchmarks of a model that is not broken."""
    if not model.checks:
        return "no check run"
    tested = [check for check in model.checks if check.kind != "task" and check.base_can]
    slight = [check.name for check in tested if check.verdict == "lower"]
    if slight:
        return f"a fall of under 2 points on {join_words(slight)}"
    doubted = [check.name for check in tested if change_of(check).verdict == "maybe lower"]
    if doubted:
        return f"no confirmed fall, though {join_words(doubted)} may have fallen"
    if not tested:
        return f"no result, since the {model.sides[0]} can do none of the checks"
    if len(tested) == 1:
        return f"no detectable fall on {tested[0].name}"
    return f"no detectable fall on the {len(tested)} checks that the {model.sides[0]} can do"


def recommendation(diff: Diff, info: DiffInfo | None) -> str:
    """Return the text that says which checkpoint to use, or "" for a diff of a single model.

    Args:
        diff: The comparison.
        info: If it has a `max_drift`, as after `watch`, the text names the last checkpoint within
            that limit, or says that there is none.
    """
    if info and info.max_drift is not None:
        within = f"with a drift of at most {info.max_drift}"
        if diff.recommended:
            return f"The last checkpoint {within} is {info.locations[diff.recommended]}."
        last = focus(diff)
        if last.drift and last.drift[0].kl.value <= info.max_drift:
            return f"The drift of {last.name} is within {info.max_drift}, but it has no checkpoint."
        return f"No checkpoint on disk was measured {within}."
    if len(diff.models) == 1:
        return ""
    if info and info.deployments:
        if not any(each.is_file for each in info.deployments.values()):
            return ""
        if diff.recommended:
            return f"The smallest file that is intact is {diff.recommended}."
        return "No file is recommended, since none is intact."
    if all(model.status == "broken" for model in diff.models):
        return "No checkpoint is recommended, since all are broken."
    return f"Recommended: {diff.recommended or 'none'}. {RULE}"


def describe_drift(found: DriftResult) -> str:
    """Return a sentence or two on one drift result: its size, and the topics that moved most."""
    topics = [f"{topic} ({format_nats(kl.value)})" for topic, kl in found.by_topic.items()][:2]
    most = f" It is largest on {join_words(topics)}." if topics and found.kl.value >= 0.001 else ""
    ends = format_interval(found.kl)
    interval = f" ({ends})" if ends else ""
    return (
        f"Drift on {found.source}: {format_nats(found.kl.value)} nats a token{interval}, and "
        f"{format_nats(found.first_token_kl.value)} on the first; the top token is the same "
        f"{found.same_top_token.value:.0%} of the time.{most}"
    )


def _task_sentence(task: CheckResult) -> str:
    """Return a sentence that says how a task's score changed from the base to the fine-tune."""
    change = change_of(task)
    verb = {"higher": "rose", "lower": "fell"}.get(task.verdict, "went")
    doubt = f" ({change.doubt})" if change.doubt else ""
    scores = f"from {task.base:.2f} to {task.tuned:.2f}{doubt}"
    return f"On its task {task.name}, {display_name(task.metric)} {verb} {scores}."


def change_of(check: CheckResult) -> Change:
    """Return a check's paired test as a `Change`, which puts the result into words."""
    test = PairedTest(
        estimate=check.change, **check.model_dump(include={"verdict", "within", "rows_needed"})
    )
    return Change(test, "points" if check.metric in PROPORTIONS else "plain")


def describe_deployment(model: ModelDiff) -> str:
    """Return the sentences that say how a GGUF file or a server was measured, or ""."""
    deployment = model.deployment
    if not deployment:
        return ""
    sentences = []
    if model.drift and deployment.is_file:
        sentences.append("That is of the file's weights, run by Transformers.")
    elif model.drift:
        sentences.append(
            "That is reverse top-k drift, a lower bound: the server wrote, and the reference "
            "scored its likeliest tokens. The server differs from itself by "
            f"{format_nats(deployment.own_drift)}."
        )
    if deployment.strength is not None:
        sentences.append(f"It shows {deployment.strength:z.0%} of the adapter's effect.")
    return " ".join(sentences)


def format_nats(value: float) -> str:
    """Format a KL divergence with three decimals below 0.1, two below 10, and otherwise one."""
    if value < 0.1:
        return f"{value:.3f}"
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.1f}"


def format_interval(found: Estimate) -> str:
    """Format the interval of a KL divergence, or return "" if it has no width."""
    ends = found.interval
    return " to ".join(map(format_nats, ends)) if ends and ends[0] < ends[1] else ""
