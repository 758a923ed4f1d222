"""Read the files of `--task`, which hold the task that a model was tuned for."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.template_fit import TemplateFit
from curlora.config import TaskConfig, TrainingConfig
from curlora.config.document import Document
from curlora.data.examples import Example, TaskData
from curlora.data.facts import figures, names
from curlora.errors import InputError
from curlora.findings.rows import (
    answers_in_inputs,
    answers_too_long,
    describe_cut_rows,
    evaluation_findings,
)
from curlora.findings.wording import make_finding
from curlora.guessing.answers import has_reasoning
from curlora.guessing.splits import Part
from curlora.guessing.tasks import guess_task
from curlora.store.finding_records import Finding

TASK_ROWS = 100
_THINKING_TOKENS = 512
LONG_ANSWER = 25  # words; beyond that, overlap says little and generating is slow
_LONG_FACTUAL_ANSWER = 50  # words


def scored_part(name: str, parts: Sequence[Part]) -> Part:
    """Return the split of the task `name` to score on.

    This is the last of `parts` that is held out and has labels. Failing that, it is the first
    held-out part, or else the first part.
    """
    held_out = [part for part in parts if not part.is_for_training]
    labelled = (part for part in reversed(held_out) if guess_task(name, [part], True).data)
    return next(labelled, (held_out or parts)[0])


def load_user_task(
    name: str,
    part: Part,
    tokenizer: ModelTokenizer,
    metric: Any = None,
    thinking: bool | None = None,
) -> TaskData:
    """Read a user's file as a task that the model answers in words, with its rows in `eval`.

    Args:
        name: The task's name.
        part: The file, in any layout that `init` recognises.
        tokenizer: The base model's tokenizer, with its chat template and context length.
        metric: A metric's name, "file.py:function" or a function. By default it suits the answers.
        thinking: Whether to ask with thinking on. By default it is on if the rows have reasoning.
    """
    is_chat = bool(tokenizer.pretrained.chat_template)
    guess = guess_task(name, [replace(part, role="test")], is_chat)
    if not guess.data:
        raise InputError(f"--task {guess.notices[-1]}")
    if "messages" in guess.settings and not is_chat:
        raise InputError(
            f"--task {part}: holds chats, and the base model has no chat template. Give a base "
            "with the one that was trained with, or plain prompts and completions."
        )
    TemplateFit(tokenizer).check_task(guess.data)
    if thinking is None:
        thinking = has_reasoning(guess.data)
    guess.data = replace(guess.data, thinks=thinking and is_chat)
    guess.fit_to_model(tokenizer)
    settings: dict[str, Any] = guess.settings
    if settings["format"] == "label_words" and is_chat:
        settings["chat"] = True
    if metric and settings["format"] != "generation":
        raise InputError(
            f"--metric: {part} has no written answers for it to score. Remove it: classes and "
            "choices are scored by accuracy."
        )
    if metric:
        settings["metric"] = metric
    elif settings.get("metric") == "f1":
        settings["metric"] = _free_text_metric(guess.data.eval.examples)
    if settings.get("metric") == "log_likelihood":
        settings = {k: v for k, v in settings.items() if k not in ("max_new_tokens", "stop")}
    origin = "--metric" if metric else name
    data = replace(guess.data, task=Document({}, origin=origin).validate(TaskConfig, settings))
    return with_thinking(data, tokenizer) if data.thinks else data


def with_thinking(data: TaskData, tokenizer: ModelTokenizer) -> TaskData:
    """Return a task that is asked with thinking on, and whose replies have room for a thought."""
    if not (data.task.chat and data.task.spec.generates):
        return data
    room = min(_THINKING_TOKENS, (tokenizer.max_length or 2 * _THINKING_TOKENS) // 2)
    return replace(data, task=data.task.model_copy(update={"max_new_tokens": room}), thinks=True)


def was_trained_to_think(name: str, parts: Sequence[Part], tokenizer: ModelTokenizer) -> bool:
    """Return whether a task's training file has reasoning, which its test file may leave out."""
    if len(parts) == 1 or "think" not in str(tokenizer.pretrained.chat_template):
        return False
    data = guess_task(name, [replace(parts[0], role="test")], True).data
    return bool(data and has_reasoning(data))


def _free_text_metric(examples: Sequence[Example]) -> str:
    """Return the metric for free answers: F1, with facts checked if they state any, unless long."""
    stating = fmean(bool(figures(row.label) or names(row.label)) for row in examples)
    length = mean_words(examples)
    if length <= LONG_ANSWER:
        return "checked_f1" if stating else "f1"
    return "checked_f1" if stating > 0.5 and length <= _LONG_FACTUAL_ANSWER else "log_likelihood"


def mean_words(examples: Sequence[Example]) -> float:
    """Return the mean number of words in the examples' labels."""
    return fmean(len(example.label.split()) for example in examples)


def task_findings(
    data: TaskData, settings: TrainingConfig, tokenizer: ModelTokenizer
) -> list[Finding]:
    """Return findings about problems in a task's rows that could make its score meaningless.

    These are rows all of one class, answers that appear in the inputs, and text that is cut off.

    Args:
        data: The task.
        settings: Gives the limit on a row's length.
        tokenizer: The base model's tokenizer.
    """
    findings = []
    if data.classes:
        sizes = evaluation_findings(data.name, len(data.eval), data.eval.counts, 0, is_share=True)
        findings += [finding for finding in sizes if finding.code == "single-class-eval"]
    findings += answers_in_inputs(data)
    if data.task.spec.has_answers:  # a text is divided, and never cut
        findings += answers_too_long(data, tokenizer.raw)
        cut = describe_cut_rows(data, settings, tokenizer)
        if cut:
            findings.append(make_finding("inputs-truncated", f"{data.name}: {cut}", task=data.name))
    return findings
