"""Check an experiment's data and settings for problems, without loading the model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import Experiment, Method
from curlora.config.tasks import TEXT_METRICS
from curlora.config.training import INPUT_SETTINGS
from curlora.data.examples import AbsentSplit, TaskData
from curlora.data.inputs import Inputs
from curlora.data.texts import TextData
from curlora.experiment.analysis.old_classes import old_class_findings
from curlora.findings.rows import (
    OWN_TRAINING_ROWS,
    answers_in_inputs,
    answers_too_long,
    describe_cut_rows,
    evaluation_findings,
)
from curlora.findings.wording import make_finding
from curlora.store.finding_records import Finding

_Check = Callable[[TaskData, Method], str | None]  # returns the evidence of a problem, if any


def run_checks(
    experiment: Experiment, inputs: Inputs, tokenizer: ModelTokenizer | None
) -> list[Finding]:
    """Run every check that needs no training.

    Args:
        experiment: The resolved experiment.
        inputs: Its tasks and perplexity texts, loaded.
        tokenizer: The model's tokenizer. Without it, lengths in tokens are not checked.
    Returns:
        The findings. A sound experiment has none.
    """
    tasks = list(inputs.tasks.values())
    methods = experiment.methods
    found = list(_train_eval_overlaps(tasks))
    for data in tasks:
        if not len(data.eval):  # `amend` has removed or retired them all
            continue
        if isinstance(data.eval, AbsentSplit):
            evidence = (
                f"{data.name}: its file is gone and the folder keeps no text, so it can no longer "
                "be scored."
            )
            found.append(make_finding("rows-gone", evidence, task=data.name))
            continue
        groups = {example.group for example in data.eval.examples} - {None}
        classes = data.eval.counts if data.classes else {}
        spec = data.task.spec
        metric = data.task.metric if spec.generates else spec.metric
        is_share = metric in ("accuracy", *TEXT_METRICS)
        found += evaluation_findings(data.name, len(data.eval), classes, len(groups), is_share)
        if spec.is_benchmark:
            continue
        found += answers_in_inputs(data)
        found += _untrained_classes(data, tasks, inputs.known_classes)
        found += _by_method("reads-padding", data, methods, _reads_padding)
        found += _by_method("warmup-never-ends", data, methods, _warmup_never_ends)
        if tokenizer and data.task.spec.has_answers:  # a text is divided, and never cut
            found += answers_too_long(data, tokenizer.raw)
            found += _by_method("inputs-truncated", data, methods, _truncation_check(tokenizer))
    found += old_class_findings(inputs, methods)
    for text in inputs.texts.values():
        found += _partial_perplexity(text, tokenizer)
    return found


def _train_eval_overlaps(tasks: Sequence[TaskData]) -> Iterator[Finding]:
    """Yield findings for evaluation rows that any task trains on, ignoring case and spacing."""

    evaluated = defaultdict(list)
    for data in tasks:
        for example, text_hash in zip(data.eval.examples, data.eval.text_hashes, strict=False):
            evaluated[text_hash].append((data.name, example))
    for trained in tasks:
        seen = dict.fromkeys(key for key in trained.train.text_hashes if key in evaluated)
        shared = defaultdict(list)
        for key in seen:
            for name, example in evaluated[key]:
                shared[name].append(example)
        for name, examples in shared.items():
            whose = OWN_TRAINING_ROWS if name == trained.name else f"{trained.name}'s training rows"
            evidence = (
                f"{name}: {len(examples):,} of the evaluation rows are also among {whose} "
                f"(one is {PurePath(examples[0].where).name})."
            )
            yield make_finding("train-eval-overlap", evidence, task=name)


def _untrained_classes(
    data: TaskData, tasks: Sequence[TaskData], known: Sequence[str]
) -> Iterator[Finding]:
    """Yield a finding if a task has classes for which no task on the same head has a training row.

    The classes in `known`, which a fine-tuned classifier already has, count as trained.
    """
    sharing = (other for other in tasks if other.task.head_name == data.task.head_name)
    trained = {label for other in sharing for label in other.train.counts}.union(known)
    missing = [f'"{label}"' for label in data.classes if label not in trained | data.retired]
    if missing and data.task.spec.has_head:
        evidence = (
            f"{data.name}: the head has an output for {', '.join(missing)}, which no training row "
            "has as its label."
        )
        yield make_finding("class-never-trained", evidence, task=data.name)


def _by_method(
    code: str, data: TaskData, methods: Sequence[Method], check: _Check
) -> Iterator[Finding]:
    """Run `check` on a task for each method, and yield a finding for each distinct message.

    Every finding has the given `code`, and names the affected methods unless all are affected.
    """
    affected = defaultdict(list)
    for method in methods:
        if data.name not in method.training:
            continue
        evidence = check(data, method)
        if evidence:
            affected[evidence].append(method.name)
    for evidence, names in affected.items():
        is_general = len(names) == len(methods)
        subject = data.name if is_general else f"{data.name} ({', '.join(names)})"
        only = names[0] if len(names) == 1 and not is_general else None
        yield make_finding(code, f"{subject}: {evidence}", only, data.name)


def _reads_padding(data: TaskData, method: Method) -> str | None:
    """Return a message if a method's head would read padding tokens on a task, else None.

    That happens when it reads the last position of right-padded batches of several rows.
    """
    settings = method.training_settings(data.name)
    at_end = settings.get("readout") == "last_position" and settings.get("padding_side") == "right"
    training = method.training[data.name]
    sizes = {"training": training.batch_size, "evaluation": training.eval_batch_size}
    padded = " and ".join(phase for phase, size in sizes.items() if size > 1)
    if not (at_end and padded and data.task.spec.has_head):
        return None
    return f"in {padded} the head reads a padding token for all but a batch's longest rows."


def _warmup_never_ends(data: TaskData, method: Method) -> str | None:
    """Return a message if training on a task ends before the warm-up does, else None."""
    training = method.training[data.name]
    steps = training.steps(len(data.train))
    warmup = training.warmup(steps)
    if "schedule" not in method.training_settings(data.name) or not 0 < steps <= warmup:
        return None
    return (
        f"training ends at step {steps:,} and the warm-up at {warmup:,}, so the rate only "
        f"reaches {(steps - 1) / warmup:.0%} of its setting."
    )


def _truncation_check(tokenizer: ModelTokenizer) -> _Check:
    """Return a check that describes how many of one task's rows a method truncates.

    The check caches its result for each combination of input settings, so use it for one task only.
    """
    cut_rows: dict[str, str] = {}

    def check(data: TaskData, method: Method) -> str | None:
        training = method.training[data.name]
        key = training.model_dump_json(include=set(INPUT_SETTINGS))
        if key not in cut_rows:
            cut_rows[key] = describe_cut_rows(data, training, tokenizer)
        return cut_rows[key]

    return check


def _partial_perplexity(text: TextData, tokenizer: ModelTokenizer | None) -> Iterator[Finding]:
    """Yield a finding if `max_tokens` limits the perplexity to the start of a text."""
    limit = text.settings.max_tokens
    if limit is None:
        return
    # A word is at least one token, so the word count usually decides without a tokenizer.
    words = len(text.text.split())
    if words > limit or (tokenizer and tokenizer.windows(text).partial):
        evidence = (
            f"{text.name}: perplexity is measured on the first {limit:,} tokens of a text of "
            f"{words:,} words."
        )
        yield make_finding("partial-perplexity", evidence)
