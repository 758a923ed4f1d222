"""Find what is wrong with one task's rows, without a model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from tokenizers import Tokenizer

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts
from curlora.config import TrainingConfig
from curlora.data.examples import Example, TaskData, spread
from curlora.data.giveaways import label_leak
from curlora.data.tokenization import encode_examples
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.store.finding_records import Finding
from curlora.store.manifest import SCORING_VERSION, TaskInfo

ENOUGH_ROWS = 100  # With fewer, an accuracy's interval can be wider than 10 points either way.
OWN_TRAINING_ROWS = "its own training rows"
_SAMPLED_ROWS = 1000
_ADDED_TOKENS = 8  # more special tokens than any tokenizer puts around a pair of texts


def evaluation_findings(
    task: str, rows: int, classes: Mapping[str, int], groups: int, is_share: bool
) -> Iterator[Finding]:
    """Yield a finding if an evaluation split has only one class, and one if it is too small.

    Args:
        task: The task's name.
        rows: The number of evaluation rows.
        classes: The number of rows of each class. Empty for a task without classes.
        groups: The number of groups of rows, which are then the independent units. 0 if none.
        is_share: Whether the score lies between 0 and 1, so its margin can be given in points.
    """
    if len(classes) == 1:
        evidence = (
            f'{task}: all {rows:,} evaluation rows are "{next(iter(classes))}", so always giving '
            "that answer scores 100%."
        )
        yield make_finding("single-class-eval", evidence, task=task)
    units = groups or rows
    if units < ENOUGH_ROWS:
        size = f"{rows:,} evaluation rows" + (f" in {groups} groups" if groups else "")
        margin = min(50, 98 / math.sqrt(units))  # 1.96 standard errors of a 50% accuracy
        off = (
            f"{margin:.0f} points in 100" if is_share else f"{margin / 50:.1f} standard deviations"
        )
        evidence = f"{task}: with {size}, a score can be off by {off}."
        yield make_finding("eval-too-small", evidence, task=task)


def answers_in_inputs(data: TaskData) -> Iterator[Finding]:
    """Yield a finding for each input column of a task that seems to give the answer away.

    A sample of the training rows is checked, or of the evaluation rows if there are no training
    rows. Tasks that read chat messages are not checked.
    """
    task = data.task
    rows = spread(data.train.examples or data.eval.examples, _SAMPLED_ROWS)
    if task.messages:
        return
    answers = [row.label for row in rows]
    is_alone = len(task.text) == 1
    for index, column in enumerate(task.text):
        texts = [row.texts[index] for row in rows]
        how = label_leak(column, texts, answers, has_classes=task.has_classes, is_alone=is_alone)
        if how:
            evidence = f'{data.name}: the input column "{column}" {how}.'
            yield make_finding("answer-in-input", evidence, task=data.name)


def answers_too_long(data: TaskData, tokenizer: Tokenizer) -> Iterator[Finding]:
    """Yield a finding if any evaluation row's shortest right answer exceeds `max_new_tokens`.

    Args:
        data: The task. It is checked only if the model generates its answers.
        tokenizer: The model's tokenizer, which counts the answers' tokens.
    """
    limit = data.task.max_new_tokens
    rows = data.eval.examples if data.task.writes_answers else []

    def count(some: Sequence[Example]) -> int:
        answers = [min(row.right_answers, key=len).strip() for row in some]
        return sum(len(a) > limit for a in tokenizer.encode_batch_fast(answers, False, False))

    long = _describe_count(rows, count)
    if long:
        evidence = f"{data.name}: {long} evaluation answers are longer than {limit:,} tokens."
        yield make_finding("replies-cut-short", evidence, task=data.name)


def _describe_count(rows: Sequence[Example], count: Callable[[Sequence[Example]], int]) -> str:
    """Count the rows that have some problem, and return the count in words, such as "3 of 80".

    `count` is run on a sample of a large split, which gives "about 900 of 50,000". The result is
    "" if `count` finds no such row.
    """
    sample = spread(rows, _SAMPLED_ROWS)
    found = count(sample)
    if not found:
        return ""
    about = "about " if len(sample) < len(rows) else ""
    return f"{about}{round(found * len(rows) / len(sample)):,} of {len(rows):,}"


def describe_cut_rows(data: TaskData, training: TrainingConfig, tokenizer: ModelTokenizer) -> str:
    """Return a sentence that says how many of a task's rows are truncated, or "" if none is.

    Args:
        data: The task, whose training and evaluation rows are counted.
        training: The training settings, which give `max_length`.
        tokenizer: The model's tokenizer.
    """
    count = partial(_count_truncated, Prompts(data, training, tokenizer))
    counts = []
    for role, split in (("training", data.train), ("evaluation", data.eval)):
        cut = _describe_count(split.examples, count)
        if cut:
            counts.append(f"{cut} {role} rows")
    if not counts:
        return ""
    has_history = any(row.roles.count("user") > 1 for row in data.eval.examples)
    how = ", by dropping their oldest turns" if has_history and data.drops_turns else ""
    return f"{' and '.join(counts)} are cut to {training.max_length:,} tokens{how}."


def _count_truncated(prompts: Prompts, examples: Sequence[Example]) -> int:
    """Count the examples that exceed `max_length` when encoded in the task's format."""
    tokenizer = prompts.tokenizer.raw
    training = prompts.training
    if not prompts.data.task.spec.has_head:
        try:
            return sum(map(prompts.is_cut, examples))
        except InputError:  # validation reports it, with the model's own tokenizer in a run
            return 0
    # A token covers at least a byte, so most rows need not be encoded to know that they fit.
    room = training.max_length - _ADDED_TOKENS
    separator = training.pair_separator or ""
    long = [row for row in examples if len(separator.join(row.texts).encode()) > room]
    return sum(row.truncated for row in encode_examples(tokenizer, long, training))


def outdated_scores(tasks: Iterable[TaskInfo]) -> Iterator[Finding]:
    """Yield a finding for each task whose stored scores came from an older, faulty scorer."""
    for task in tasks:
        is_squad = "squad" in (task.name, task.settings.get("builtin"))
        compares_words = task.metric in ("exact_match", "f1") and not is_squad
        if task.scoring_version < SCORING_VERSION and (compares_words or task.settings.get("chat")):
            evidence = (
                f"{task.name}: was scored by an earlier version, which ignored signs and decimal "
                "points, and misread some chat templates."
            )
            yield make_finding("scores-outdated", evidence, task=task.name)
