"""Read what `repair` trains on, and hold out the rows that it is checked on."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.template_fit import TemplateFit
from curlora.config import TaskConfig
from curlora.data.examples import Split, TaskData, spread
from curlora.data.readers.documents import is_plain_text
from curlora.data.sources import require_path
from curlora.diff.training_prompts import prompt_key
from curlora.diff.user_prompts import read_prompts
from curlora.diff.user_tasks import (
    LONG_ANSWER,
    TASK_ROWS,
    load_user_task,
    mean_words,
    with_thinking,
)
from curlora.errors import InputError
from curlora.guessing.columns import Columns
from curlora.guessing.splits import Part, group_into_tasks
from curlora.names import unused_name
from curlora.training.teacher_targets import LONGEST_ANSWER

_PROMPT_NAMES = ("prompt", "instruction", "question", "query", "input")
_ANSWER_MARKER = re.compile(r"(?im)^\W*(response|assistant|answer|output)\W*:|\[/INST\]")
_MIN_PROMPTS = 8
_HELD_OUT_SHARE = 0.25
_LONG_PROMPT = 60  # words; longer texts without answers are taken for a corpus


def held_out_tasks(
    files: Sequence[Path], tokenizer: ModelTokenizer, thinking: bool | None = None
) -> list[TaskData]:
    """Read the files of `--task`, and split each task into training prompts and held-out rows.

    Args:
        files: The user's files. Train and test files of the same task are grouped.
        tokenizer: The base model's tokenizer, with its chat template and context length.
        thinking: Whether to ask with thinking on. By default it is on if the rows have reasoning.
    Returns:
        One `TaskData` for each task. `train` holds distinct prompts, shuffled and without their
        answers. `eval` comes from the task's test file, or else is held out of the training rows.
    """
    tasks: dict[str, TaskData] = {}
    for name, parts in group_into_tasks([require_path(file) for file in files]):
        name = unused_name(name, list(tasks))
        splits = [_read_task_file(name, part, tokenizer, thinking) for part in parts]
        # Published test files often lack their labels.
        data = next((each for each in reversed(splits) if not lacks_answers(each)), splits[-1])
        rows = list({prompt_key(row): row for row in splits[0].eval.examples}.values())
        if data is splits[0]:
            held_out = spread(rows, min(TASK_ROWS, round(len(rows) * _HELD_OUT_SHARE)))
        else:
            held_out = spread(data.eval.examples, TASK_ROWS)
        held_out_keys = set(map(prompt_key, held_out))
        train_rows = [row for row in rows if prompt_key(row) not in held_out_keys]
        if len(rows) < _MIN_PROMPTS or not train_rows:
            raise InputError(
                f"--task {parts[0]}: has too few different prompts to train on some and check on "
                f"others. Give at least {_MIN_PROMPTS} that are in no test file, and at best 300."
            )
        Random(0).shuffle(train_rows)
        message = (
            f"{name}: {len(train_rows):,} prompts to train on, and {len(held_out):,} held out."
        )
        if not parts[0].is_for_training:
            message += (
                f" {parts[0]} is named as rows to test on, and will no longer be a fair test. To "
                "keep it one, give the training file."
            )
        if data.task.prompt:
            message += (
                f" Each is put as {data.task.prompt!r}. If the fine-tune saw them otherwise, give "
                "the very prompts and completions, or chats, that it was trained on."
            )
        thinks = any(each.thinks for each in splits)
        if thinks:
            message += " They are asked with thinking on."
        notices = (*dict.fromkeys(notice for each in splits for notice in each.notices), message)
        unlabelled = Split([replace(row, label="", answers=()) for row in train_rows])
        classes = list(dict.fromkeys([*data.classes, *splits[0].classes])) if data.classes else []
        longest = max(each.task.training.max_length for each in splits)
        task = _with_length_limits(data.task, longest, tokenizer)
        data = TaskData(task, classes, unlabelled, Split(list(held_out)), notices)
        tasks[name] = with_thinking(data, tokenizer) if thinks else data
    return list(tasks.values())


def _with_length_limits(task: TaskConfig, length: int, tokenizer: ModelTokenizer) -> TaskConfig:
    """Return the task with `max_length` set to `length`, capped at the model's context length.

    A task that is scored by log-likelihood also gets a `max_new_tokens`. Its answers are too long
    to be generated for scoring, but the teacher must still generate them for distillation.
    """
    context_length = tokenizer.max_length or max(length, 4 * LONGEST_ANSWER)
    training = task.training.model_copy(update={"max_length": min(length, context_length)})
    changes: dict[str, object] = {"training": training}
    if task.metric == "log_likelihood":
        changes["max_new_tokens"] = min(LONGEST_ANSWER, context_length // 4)
    return task.model_copy(update=changes)


def lacks_answers(data: TaskData) -> bool:
    """Return whether `data` is a generation task whose evaluation rows have no answers."""
    return data.task.spec.generates and not data.eval.examples[0].answers


def with_answers(data: TaskData, answers: Sequence[str]) -> TaskData:
    """Return the task with a model's `answers` as the reference labels of its evaluation rows.

    Short answers are then scored by exact match, and long ones by log-likelihood.
    """
    rows = [
        replace(row, label=answer, answers=(answer,))
        for row, answer in zip(data.eval.examples, answers, strict=True)
    ]
    metric = "log_likelihood" if mean_words(rows) > LONG_ANSWER / 3 else "exact_match"
    return replace(data, task=data.task.model_copy(update={"metric": metric}), eval=Split(rows))


def _read_task_file(
    name: str, part: Part, tokenizer: ModelTokenizer, thinking: bool | None
) -> TaskData:
    """Read one file as a task, with all its rows in `eval`.

    A file with answers is read as `diff` reads it. Any other file becomes a generation task of
    prompts alone or, if its rows do not look like prompts, stays text to continue.
    """
    is_chat = bool(tokenizer.pretrained.chat_template)
    found = problem = None
    try:
        found = load_user_task(name, part, tokenizer, thinking=thinking)
    except InputError as error:
        problem = error
    if found and found.task.spec.has_answers:
        return found
    prompts = found.eval.examples if found else []
    notices: list[str] = []
    if not found or is_plain_text(part.path):
        with suppress(InputError):
            pairs, notices = read_prompts(part.path, is_chat)
            prompts = [example for _, example in pairs]
    if not prompts:
        raise problem or InputError(f"--task {part}: has no rows.")
    texts = [prompt.texts[-1] for prompt in prompts]
    if found and not _are_prompts(part, texts, is_chat):
        message = f"{part}: is read as text to continue. Prompts go in a column called prompt."
        return replace(found, notices=(*found.notices, message))
    context_length = min(1024, tokenizer.max_length or 1024)
    task = TaskConfig.model_validate(
        {"name": name, "format": "generation", "watch": True, "eval": {"path": part.path}}
        | {"chat": is_chat, "stop": [], "max_new_tokens": min(LONGEST_ANSWER, context_length // 4)}
        | {"metric": "exact_match", "training": {"max_length": context_length}}
    )
    TemplateFit(tokenizer).check_rows(task, prompts)
    why = f" ({problem})" if problem else ""
    message = f"{part}: is read as prompts alone, and the fine-tune's answers count as right.{why}"
    return TaskData(task, [], Split([]), Split(prompts), (*notices, message), thinks=bool(thinking))


def _are_prompts(part: Part, texts: list[str], is_chat: bool) -> bool:
    """Return whether unlabelled texts are prompts to answer, and not a corpus to continue.

    They are prompts if a column has a name such as "prompt". For a chat model, they are also
    prompts if they are short and most of them contain no marker such as "Response:".
    """
    if Columns.of(part.table).named(_PROMPT_NAMES):
        return True
    has_answers = fmean(bool(_ANSWER_MARKER.search(text)) for text in texts) > 0.5
    return is_chat and not has_answers and fmean(len(t.split()) for t in texts) <= _LONG_PROMPT
