"""Find the system prompt that a model will be used under, and put requests under it."""

from collections.abc import Sequence
from dataclasses import replace

from curlora.chat.open_prompts import under_system, usual_system_prompt
from curlora.data.examples import Example, TaskData
from curlora.targets.target import Prompt


def shared_system_prompt(tasks: Sequence[TaskData]) -> str | None:
    """Return the system prompt that over half of the tasks' rows have, or None."""
    return usual_system_prompt([row for data in tasks for row in data.eval.examples])


def with_system_prompt(example: Example, system: str | None) -> Example:
    """Return a request with `system` before any system prompt of its own. None changes nothing."""
    if not system or (example.roles[:1] == ("system",) and example.texts[0] == system):
        return example
    prompt = Prompt.of(example)
    changed = Prompt(
        messages=under_system(prompt.messages or prompt.text, system), tools=prompt.tools
    )
    return replace(changed.as_example(0, example.where), id=example.id)
