"""Choose general prompts to train on, which share none with those that `diff` asks."""

from pathlib import Path
from random import Random

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.open_prompts import open_prompt_data
from curlora.chat.template_fit import TemplateFit
from curlora.data.cells import label_key
from curlora.data.examples import Example
from curlora.diff.built_in_prompts import drift_prompts
from curlora.diff.suite import PROMPTS
from curlora.diff.user_prompts import read_prompts
from curlora.errors import InputError
from curlora.training.pool import general_prompts


def training_prompts(
    file: Path | None, is_chat: bool, tokenizer: ModelTokenizer | None = None
) -> tuple[list[Example], list[str]]:
    """Return the user's general prompts or else the built-in ones, and notices for the user.

    The user's prompts are shuffled, and any that `diff` measures drift on are left out.

    Args:
        file: The user's prompts, if any.
        is_chat: Whether the model has a chat template.
        tokenizer: The model's, to check the user's prompts against that template.
    """
    if not file:
        return general_prompts(is_chat), []
    found, notices = read_prompts(file, is_chat)
    TemplateFit(tokenizer).check_task(
        open_prompt_data(PROMPTS, [row for _, row in found], 1, is_chat)
    )
    measured = {prompt_key(example) for _, example in drift_prompts(is_chat)}
    prompts = [example for _, example in found if prompt_key(example) not in measured]
    if not prompts:
        raise InputError(f"--prompts {file}: has only prompts that the result is checked on.")
    left = len(found) - len(prompts)
    if left:
        notices.append(f"{file}: {left} prompts are left out, since the result is checked on them.")
    Random(0).shuffle(prompts)
    return prompts, notices


def prompt_key(example: Example) -> tuple[str, ...]:
    """Return a key for finding duplicate prompts: the normalised texts, choices and tools."""
    return tuple(map(label_key, (*example.texts, *example.choices, str(example.tools))))
