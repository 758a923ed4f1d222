"""Every finding's stable code and its remedy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from tokenizers import Tokenizer

from curlora.config import Experiment, Method, TrainingConfig
from curlora.config.training import INPUT_SETTINGS
from curlora.data.examples import Example, TaskData
from curlora.data.inputs import Inputs
from curlora.data.texts import TextData
from curlora.data.tokenization import encode_examples, literal, prompt_text
from curlora.data.windows import cut_into_windows
from curlora.store.types import Finding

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


ENOUGH_ROWS = 100
"""With fewer, an accuracy's interval can be wider than 10 points either way."""
_ADDED_TOKENS = 8
"""More special tokens than any tokenizer puts around a pair of texts."""


def check_findings(
    experiment: Experiment, inputs: Inputs, tokenizer: Tokenizer | None, model_limit: int | None
) -> list[Finding]:
    tokenizer = tokenizer and literal(tokenizer)
    tasks, methods = list(inputs.tasks.values()), experiment.methods
    found = list(_overlaps(tasks))
    for data in tasks:
        groups = {example.group for example in data.eval.examples} - {None}
        classes = data.eval.counts if data.classes else {}
        found += evaluation_findings(data.name, len(data.eval), classes, len(groups))
        found += _untrained_classes(data, tasks)
        found += _by_method("reads-padding", data, methods, _padding)
        found += _by_method("warmup-never-ends", data, methods, _warmup)
        if tokenizer:
            found += _by_method("inputs-truncated", data, methods, _truncation(tokenizer, data))
    for text in inputs.texts.values():
        found += _partial_perplexity(text, tokenizer, model_limit)
    return found


def evaluation_findings(
    task: str, rows: int, classes: Mapping[str, int], groups: int
) -> Iterator[Finding]:
    if len(classes) == 1:
        evidence = (
            f'{task}: all {rows:,} evaluation rows are "{next(iter(classes))}", so always giving '
            "that answer scores 100%."
        )
        yield finding("single-class-eval", evidence, task=task)
    if (units := groups or rows) < ENOUGH_ROWS:
        size = f"{rows:,} evaluation rows" + (f" in {groups} groups" if groups else "")
        margin = min(50, 98 / math.sqrt(units))
        evidence = f"{task}: with {size}, a score can be off by {margin:.0f} points in 100."
        yield finding("eval-too-small", evidence, task=task)


def _overlaps(tasks: Sequence[TaskData]) -> Iterator[Finding]:
    def wording(example: Example) -> tuple[str, ...]:
        return tuple(
            " ".join(text.casefold().split()) for text in (*example.texts, *example.choices)
        )

    evaluated = defaultdict(list)
    for data in tasks:
        for example in data.eval.examples:
            evaluated[wording(example)].append((data.name, example))
    for trained in tasks:
        seen = dict.fromkeys(
            key for key in map(wording, trained.train.examples) if key in evaluated
        )
        shared = defaultdict(list)
        for name, example in (entry for key in seen for entry in evaluated[key]):
            shared[name].append(example)
        for name, examples in shared.items():
            whose = "its own" if name == trained.name else f"{trained.name}'s"
            evidence = (
                f"{name}: {len(examples):,} of the evaluation rows are also among {whose} training "
                f"rows (one is {PurePath(examples[0].where).name})."
            )
            yield finding("train-eval-overlap", evidence, task=name)


def _untrained_classes(data: TaskData, tasks: Sequence[TaskData]) -> Iterator[Finding]:
    sharing = (other for other in tasks if other.task.head_name == data.task.head_name)
    trained = {label for other in sharing for label in other.train.counts}
    missing = [f'"{label}"' for label in data.classes if label not in trained]
    if missing and data.task.spec.has_head:
        evidence = (
            f"{data.name}: the head has an output for {', '.join(missing)}, which no training row "
            "has as its label."
        )
        yield finding("class-never-trained", evidence, task=data.name)


def _by_method(
    code: str,
    data: TaskData,
    methods: Sequence[Method],
    check: Callable[[TaskData, Method], str | None],
) -> Iterator[Finding]:
    """One finding for all the methods about which `check` says the same."""
    affected = defaultdict(list)
    for method in methods:
        if data.name in method.training and (evidence := check(data, method)):
            affected[evidence].append(method.name)
    for evidence, names in affected.items():
        is_general = len(names) == len(methods)
        subject = data.name if is_general else f"{data.name} ({', '.join(names)})"
        only = names[0] if len(names) == 1 and not is_general else None
        yield finding(code, f"{subject}: {evidence}", only, data.name)


def _padding(data: TaskData, method: Method) -> str | None:
    settings = method.training_settings(data.name)
    at_end = settings.get("readout") == "last_position" and settings.get("padding_side") == "right"
    training = method.training[data.name]
    sizes = {"training": training.batch_size, "evaluation": training.eval_batch_size}
    padded = " and ".join(phase for phase, size in sizes.items() if size > 1)
    if not (at_end and padded and data.task.spec.has_head):
        return None
    return f"in {padded} the head reads a padding token for all but a batch's longest rows."


def _warmup(data: TaskData, method: Method) -> str | None:
    training = method.training[data.name]
    steps = training.steps(len(data.train))
    warmup = training.warmup(steps)
    if "schedule" not in method.training_settings(data.name) or not 0 < steps <= warmup:
        return None
    return (
        f"training ends at step {steps:,} and the warm-up at {warmup:,}, so the rate only "
        f"reaches {(steps - 1) / warmup:.0%} of its setting."
    )


def _truncation(tokenizer: Tokenizer, data: TaskData) -> Callable[[TaskData, Method], str | None]:
    counted: dict[str, str] = {}

    def cut_rows(training: TrainingConfig) -> str:
        return " and ".join(
            f"{cut:,} of {len(split):,} {role} rows"
            for role, split in (("training", data.train), ("evaluation", data.eval))
            if (cut := count_truncated(tokenizer, data, split.examples, training))
        )

    def check(_: TaskData, method: Method) -> str | None:
        training = method.training[data.name]
        key = training.model_dump_json(include=set(INPUT_SETTINGS))
        if key not in counted:
            counted[key] = cut_rows(training)
        return counted[key] and f"{counted[key]} are cut to {training.max_length:,} tokens."

    return check


def count_truncated(
    tokenizer: Tokenizer, data: TaskData, examples: Sequence[Example], training: TrainingConfig
) -> int:
    """How many of `examples` do not fit in `max_length`, as the task's format encodes them."""
    if not data.task.spec.has_head:
        # Without a chat template's own tokens, which only Transformers can count.
        texts = [f"{prompt_text(data.task, [*e.texts], training)} {e.label}" for e in examples]
        return sum(len(row) > training.max_length for row in tokenizer.encode_batch(texts))
    # A token covers at least a byte, so most rows need not be encoded to know that they fit.
    room, joint = training.max_length - _ADDED_TOKENS, training.pair_separator or ""
    long = [example for example in examples if len(joint.join(example.texts).encode()) > room]
    return sum(row.truncated for row in encode_examples(tokenizer, long, training))


def _partial_perplexity(
    text: TextData, tokenizer: Tokenizer | None, model_limit: int | None
) -> Iterator[Finding]:
    if (limit := text.settings.max_tokens) is None:
        return
    # A word is at least one token, which usually settles it without a tokenizer.
    words = len(text.text.split())
    if words > limit or (tokenizer and cut_into_windows(tokenizer, text, model_limit).partial):
        evidence = (
            f"{text.name}: perplexity is measured on the first {limit:,} tokens of a text of "
            f"{words:,} words."
        )
        yield finding("partial-perplexity", evidence)
