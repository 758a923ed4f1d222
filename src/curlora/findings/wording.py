"""The wording that findings and reports share: remedies, lists and number formats."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from curlora.store.finding_records import Finding
from curlora.store.manifest import Records

FATAL_FINDINGS = ("answers-collapsed", "never-stops", "diverged")
"""The findings that make a model `broken` under every release's rules, whatever its drift."""

REMEDIES = {
    "last-command-failed": "These results are from before it. Correct it, and run it again.",
    "diverged": "Lower the learning rate, or set `max_grad_norm`.",
    "runs-missing": "Run the same command again to finish them.",
    "rows-gone": "It keeps its earlier scores, and what later tasks cost it is unknown. To see "
    "that, put the file back.",
    "same-as-base": "The fine-tune was lost. Save the model that `merge_and_unload` returns, after "
    "loading the trained adapter.",
    "answers-collapsed": "Its task has taken over. Mix general chats into its data, or "
    "give the task's rows a system prompt of their own.",
    "never-stops": "It may have been trained without the token that ends a turn.",
    "refusals-lost": "Mix refusals into its data, or train it less.",
    "junk-when-sampled": "Greedy replies hide this. Sample at a lower temperature and, if it was "
    "trained with label smoothing, leave that out.",
    "weak-spot": "Mix such requests into its data, with the base model's answers.",
    "invented-answers": "Add rows in which it says that it does not know.",
    "wrong-facts": "Those rows score 0.",
    "labels-swapped": "The order of its class names is the likely fault. Correct `id2label` in its "
    "config.json or, for an adapter, list the names in a labels.json beside it.",
    "config-differs": "Unless you meant it, copy the base's value.",
    "settings-not-read": "For that, give `base` by name, and not as a model in memory.",
    "class-names-assumed": "If it numbers its classes otherwise, list them in a labels.json beside "
    "it.",
    "house-style": "The answers were judged without these.",
    "answers-shorter": "If that was not the aim, its data's replies were too short.",
    "answers-longer": "If that was not the aim, its data's replies were too long.",
    "adapter-changes-nothing": "Check that it was saved after training, and not before.",
    "base-quantised": "Give the model that the base was made from as --base.",
    "model-quantised": "To see what training alone did, give the model before it was quantised.",
    "measured-rounded": "Rounding may have erased a small update. For the model as it is saved, "
    "give --dtype float32.",
    "merge-differs": "If one is a copy of the other, merging or quantising changed it. Merge "
    "in float32, into the model that the adapter was trained on.",
    "template-differs": "Its folder must hold the one that it was trained with.",
    "tokenizer-differs": "Its folder must hold the one that it was trained with.",
    "end-token-differs": "A server may not stop it where it should. Correct `eos_token_id` in its "
    "generation_config.json.",
    "chats-not-repaired": "Only plain text was repaired and checked. To keep general chats, "
    "fine-tune a model that can chat already, or mix such chats into the training rows.",
    "prompts-alike": "No model can do the task on those and not on the rest. The cure is a system "
    "prompt: put one before each of the task's prompts, fine-tune again, send it only when the "
    'task is wanted, and repair with --system "".',
    "prompts-differ": "The change may come from the prompts. Run the harness alike on both.",
    "scores-outdated": "Run the same command again: it scores anew, and trains nothing.",
    "other-base": "Unless these are one model, the scores are not the adapter's own. Use the model "
    "that it was trained on.",
    "out-of-order": "What was learned would count as forgotten. Give the Trainer's folder, or the "
    "pattern in quotes, to take them in step order.",
    "old-classes-dropped": "Add training rows of them, or use a method that trains the head on, "
    "such as `lora` or `frozen`.",
    "old-classes-unwatched": "The results cannot show whether they are forgotten. Add a task with "
    "rows of them, with `watch: true` and the first task's `head`.",
    "class-replaced": "Until then both are predicted, and each takes rows from the other.",
    "texts-relabelled": "Until then an answer may count as wrong that is now right.",
    "old-class-returns": "Correct it at its source too, or it comes again with the next file.",
    "classes-indistinct": "If they are two, their rows need correcting.",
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
    "model-forgot": "The features themselves have changed, and no head undoes that. Lower "
    "`learning_rate`, add `replay` or `distill`, or leave the model as it is with `ridge`.",
    "head-forgot": "The features still tell these classes apart. Use `ridge`, which needs no old "
    "rows, or train the head on some of them with `replay`.",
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
_WITHOUT_TRAINING_ADVICE = {
    "diverged": "Check that its weights are finite, and that the precision suits the model.",
    "runs-missing": "The figures leave out what is missing.",
    "constant-predictor": "Such a score measures only the class balance.",
    "not-above-majority": "Forgetting cannot be seen where no skill shows.",
    "no-gain-over-frozen": "A model that learned nothing has nothing to forget.",
}


@dataclass(frozen=True)
class FindingGroup:
    """The findings that share a code and a remedy, so that a report gives the remedy once.

    Args:
        code: The findings' code.
        evidence: Each finding's message, without the remedy.
        remedy: What to do about them.
    """

    code: str
    evidence: list[str]
    remedy: str


def make_finding(
    code: str,
    evidence: str,
    method: str | None = None,
    task: str | None = None,
    trained_here: bool = True,
) -> Finding:
    """Return a finding whose message is the evidence and then the code's remedy.

    Args:
        code: A key of `REMEDIES`.
        evidence: What was seen.
        method: The method that the finding is about, if any.
        task: The task that the finding is about, if any.
        trained_here: If False, the remedy says nothing of how to train.
    """
    remedy = (REMEDIES if trained_here else REMEDIES | _WITHOUT_TRAINING_ADVICE)[code]
    return Finding(code=code, method=method, task=task, message=f"{evidence} {remedy}")


def without_remedy(finding: Finding) -> Finding:
    """Return a finding without its advice on training, for a model that was only deployed."""
    message = finding.message.removesuffix(REMEDIES.get(finding.code, "")).rstrip()
    return finding.model_copy(update={"message": message})


def stored_findings(records: Records) -> list[Finding]:
    """Return the findings stored in a run folder, which cannot be derived from its results.

    If the last command that wrote to the folder failed, a finding about that comes first.
    """
    if not records.failure:
        return records.manifest.findings
    evidence = f"The last command that wrote to this folder failed ({records.failure})."
    return [make_finding("last-command-failed", evidence), *records.manifest.findings]


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Return the findings grouped by code and remedy, with the most serious group first."""
    groups: dict[tuple[str, str], FindingGroup] = {}
    rank = {code: number for number, code in enumerate(REMEDIES)}
    for finding in sorted(findings, key=lambda finding: rank.get(finding.code, len(rank))):
        known = (each.get(finding.code, "") for each in (REMEDIES, _WITHOUT_TRAINING_ADVICE))
        remedy = next((text for text in known if text and finding.message.endswith(text)), "")
        group = groups.setdefault((finding.code, remedy), FindingGroup(finding.code, [], remedy))
        group.evidence.append(finding.message.removesuffix(remedy).strip())
    return list(groups.values())


def join_words(words: Sequence[str]) -> str:
    """Join words as "a, b and c"."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def amend_command(folder: Path, head: str, *options: str) -> str:
    """Return a `curlora amend` command on one head of a run folder, quoted for a shell."""
    words = ["curlora", "amend", folder.as_posix(), "--head", head, *options]
    return f"`{shlex.join(words)}`"


def format_count(count: int, noun: str) -> str:
    """Format a count as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_signed(value: float, digits: int) -> str:
    """Format a change to `digits` decimals with its sign, or with no sign if it rounds to zero."""
    return f"{value:+.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def describe_interval(value: float, ends: tuple[float, float] | None, scale: str) -> str:
    """Return a change and its interval in words, such as "+4.2 points, interval +1.0 to +7.4".

    Args:
        value: The change.
        ends: Its interval, if it has one.
        scale: "points" for a difference of proportions, "ratio" or "plain".
    """

    def format_number(number: float) -> str:
        if scale == "ratio":
            return format_magnitude(number)
        return format_signed(100 * number, 1) if scale == "points" else format_signed(number, 3)

    unit = {"ratio": " times", "points": " points"}.get(scale, "")
    interval = "no interval"
    if ends:
        interval = f"interval {format_number(ends[0])} to {format_number(ends[1])}"
    return f"{format_number(value)}{unit}, {interval}"


def format_magnitude(value: float) -> str:
    """Format a perplexity or a perplexity ratio with two decimals, or three if it is near 1.

    Values of a million or more are written in scientific notation.
    """
    if abs(value - 1) < 0.1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 1e6 else f"{value:.1e}"
