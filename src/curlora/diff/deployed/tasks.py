"""Fit a suite's tasks to a server, which can write an answer but cannot score a given one."""

from dataclasses import replace

from curlora.chat.prompts import Prompts
from curlora.data.examples import Split, spread
from curlora.diff.suite import ScoredTask, Suite
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.targets.local import LocalTarget
from curlora.targets.target import Prompt

_LONG_ANSWER_TOKENS = 256
_SPARE_TOKENS = 4
_PROMPTS_EACH = 32


def ask_for_written_answers(suite: Suite, progress: Progress) -> None:
    """Have every task of a suite scored on what the models write, and tell the user of changes.

    Raises:
        InputError: A part of the suite needs the likelihood of a given text.
    """
    if suite.texts:
        raise InputError("--text: a server cannot score a given text. Give a GGUF file instead.")
    for number, part in enumerate(suite.scored):
        if isinstance(part, ScoredTask) and not part.data.task.writes_answers:
            suite.scored[number] = _written(part, progress)


def task_prompts(suite: Suite, reference: LocalTarget) -> list[Prompt]:
    """Return some prompts of each of the user's tasks, where a fine-tune shows most."""
    found = []
    for part in suite.tasks:
        if part.kind != "task" or not part.data.task.spec.has_answers:
            continue
        prompts = Prompts(part.data, part.settings, reference.tokenizer)
        for row in spread(part.data.eval.examples, _PROMPTS_EACH):
            if row.roles:
                found.append(Prompt.of(row))
                continue
            request = prompts.request(row)
            if request.messages:
                found.append(Prompt(messages=request.messages, tools=request.tools))
            elif not reference.is_chat:
                found.append(Prompt(request.text))
    return found


def _written(part: ScoredTask, progress: Progress) -> ScoredTask:
    """Return a task that was scored by likelihood as one whose answers are generated."""
    data, task = part.data, part.data.task
    if part.kind == "task" and task.spec.generates:
        progress.say(
            f"{part.name}: a server gives no likelihoods, so its answers are scored by F1."
        )
        changes = {"metric": "f1", "max_new_tokens": _LONG_ANSWER_TOKENS}
        return replace(part, data=replace(data, task=task.model_copy(update=changes)))
    if part.kind == "task" and data.classes:
        progress.say(f"{part.name}: a server gives no likelihoods, so the class must be written.")
        words = task.words or {name: name for name in data.classes}
        rows = [
            replace(row, label=words[row.label], answers=(words[row.label],))
            for row in data.eval.examples
        ]
        longest = max(len(word.encode()) for word in words.values()) + _SPARE_TOKENS
        changes = {"format": "generation", "metric": "exact_match", "max_new_tokens": longest}
        written = replace(data, task=task.model_copy(update=changes), classes=[], eval=Split(rows))
        return replace(part, data=written)
    raise InputError(
        f"{part.name}: public benchmarks and tasks of multiple choice cannot be scored through a "
        "server. Leave it out, or give a GGUF file."
    )
