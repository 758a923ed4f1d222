"""Read a file of the user's own prompts."""

from dataclasses import replace
from pathlib import Path

from curlora.config import DataSource, TaskConfig
from curlora.data.cells import label_key
from curlora.data.examples import Example
from curlora.data.rows import read_unlabelled
from curlora.data.sources import open_unlabelled, require_path
from curlora.errors import InputError
from curlora.guessing.columns import Columns
from curlora.guessing.layouts import guess_layout
from curlora.names import format_names


def read_prompts(path: Path, is_chat: bool) -> tuple[list[tuple[str, Example]], list[str]]:
    """Read a user's prompts: one on each line, or the questions of any table or chat file.

    Args:
        path: The file.
        is_chat: Whether the model has a chat template. Without one, a file of chats is refused.
    Returns:
        The (topic, prompt) pairs, and notices for the user. The topic comes from a `topic` or
        `category` column, and is "" without one.
    """
    table = open_unlabelled(DataSource(path=require_path(path)), ["prompt"])
    columns = Columns.of(table)
    topics = columns.named(("topic", "category"))[:1]
    rest = columns.without(*topics)
    layout = guess_layout(rest, is_chat) if len(rest.all) > 1 else None
    guessed = layout.settings if layout else {}
    settings = {key: guessed[key] for key in guessed if key in ("text", "messages", "tools")}
    if not settings:
        chats = [column for column in rest.all if column.chats]
        named = rest.named(("prompt", "instruction", "question", "text", "input", "query"))
        found = chats or named
        if not found and len(rest.all) == 1:
            found = list(rest.all)
        if not found:
            raise InputError(
                f"--prompts {path}: none of {format_names(table.columns)} looks like prompts. Call "
                'their column "prompt".'
            )
        settings = {"messages" if chats else "text": found[0].name}
    if "messages" in settings and not is_chat:
        raise InputError(f"--prompts {path}: holds chats, and the base model has no chat template.")
    task = TaskConfig.model_validate(
        {
            "name": "prompts",
            "format": "generation",
            "watch": True,
            "eval": {"path": path},
            **settings,
        }
    )
    rows = read_unlabelled(task, table.with_nested([*task.text, *task.message_columns]))
    names = table.column(topics[0].name, "topic") if topics else [""] * len(table)
    prompts = []
    for example in rows.split(rows.usable).examples:
        texts = example.texts if example.roles else ("\n\n".join(filter(None, example.texts)),)
        prompts.append((label_key(names[int(example.id)]), replace(example, texts=texts)))
    return prompts, rows.notices
