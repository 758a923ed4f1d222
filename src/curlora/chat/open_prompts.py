"""Set up prompts that have no correct answers, as `diff`, `repair` and `anchor` use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts
from curlora.config import TaskConfig, TrainingConfig
from curlora.data.examples import Example, Message, Split, TaskData
from curlora.errors import InputError

LONGEST_PROMPT = 2048  # tokens
LONG_CONTEXT = 4096
"""The most tokens in a prompt whose continuation is only scored, and not generated."""
NO_LEAD = "curlora_no_lead"
"""The template argument that leaves the start of a reply to the model, as a server does."""
BATCH_ROWS = 256
"""How many replies are written at once. `generate` takes fewer if its cache has no room."""


def fits(prompts: Prompts, example: Example) -> bool:
    """Return whether an example's prompt can be encoded, with room left for the answer.

    A prompt that fits only after truncation counts. A chat that the template refuses does not.

    Args:
        prompts: The encoder for the task and the model.
        example: The prompt to try.
    """
    prompts.dialogue  # noqa: B018 - a template that cannot be used at all is an error
    try:
        prompts.question(example)
    except InputError:
        return False
    return True


def usual_system_prompt(rows: Sequence[Example]) -> str | None:
    """Return the system prompt that over half of the rows have, or None."""
    systems = Counter(row.texts[0] for row in rows if row.roles[:1] == ("system",))
    for system, count in systems.most_common(1):
        if 2 * count > len(rows) and system.strip():
            return system
    return None


def under_system(prompt: str | Sequence[Mapping[str, Any]], system: str) -> list[Message]:
    """Return a prompt as messages, with `system` before any system prompt of its own."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = list(map(dict, prompt))
    if messages[0]["role"] == "system":
        system = f"{system}\n\n{messages.pop(0)['content']}"
    return [{"role": "system", "content": system}, *messages]


def open_prompt_data(
    name: str, examples: Sequence[Example], new_tokens: int, is_chat: bool, stop: Sequence[str] = ()
) -> TaskData:
    """Return the data of a generation task that has only evaluation prompts, and no training.

    Args:
        name: The task's name.
        examples: The prompts.
        new_tokens: The most tokens to generate for each prompt.
        is_chat: Whether to apply the model's chat template.
        stop: Strings at which generation stops.
    """
    task = TaskConfig.model_construct(
        name=name,
        format="generation",
        watch=True,
        chat=is_chat,
        max_new_tokens=new_tokens,
        stop=list(stop),
    )
    return TaskData(task, [], Split([]), Split(list(examples)))


def open_prompt_settings(
    tokenizer: ModelTokenizer, is_chat: bool, longest: int = LONGEST_PROMPT
) -> TrainingConfig:
    """Return the settings that `diff` encodes prompts with: the length limit and batch size.

    Args:
        tokenizer: Supplies the model's context length.
        is_chat: Whether the prompts are chats. Only then is their outer whitespace stripped.
        longest: The most tokens in a prompt, if the model's context allows that many.
    """
    room = min(longest, tokenizer.max_length or longest)
    return TrainingConfig(max_length=room, eval_batch_size=BATCH_ROWS, strip_text=is_chat)
