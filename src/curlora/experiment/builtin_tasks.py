"""Fills in what a task's entry leaves to the built-in task that it names."""

from typing import Any

from curlora.errors import suggest
from curlora.experiment.base import mistake
from curlora.experiment.builtin import BUILTIN, BUILTIN_TASKS, BuiltinData

_ROLES = ("train", "eval")


def with_builtin(entry: Any) -> Any:
    task = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(task, dict):
        return task
    name = task.get("builtin", task.get("name"))
    if not isinstance(name, str):
        return task
    own = [role for role in _ROLES if _names_another_place(task.get(role), name)]
    # A user's own cola.csv is not the built-in cola, unless the entry asks for that.
    is_all_own = "train" in own and ("eval" in own or task.get("eval") is None)
    if "builtin" not in task and (is_all_own or (own and name not in BUILTIN_TASKS)):
        return task
    if name not in BUILTIN_TASKS:
        raise mistake(
            f'"{name}" is not a built-in task. {suggest(name, BUILTIN_TASKS)} '
            "For a task of your own, give its `train` file."
        )
    defaults = _defaults(name, task)
    filled = {"name": name, **defaults, **task}
    for role in _ROLES:
        if role not in own and isinstance(filled[role], dict):
            filled[role] = {"builtin": name, **defaults[role], **filled[role]}
    return filled


def _names_another_place(source: Any, name: str) -> bool:
    if not isinstance(source, dict):
        return source is not None
    return source.get("builtin") != name and bool(source.keys() - {"split", "limit", "sample"})


def _defaults(name: str, task: dict[str, Any]) -> dict[str, Any]:
    data = BUILTIN[name]
    defaults = dict(data.task)
    if task.get("watch") is True and "head" not in task:
        defaults.setdefault("format", "label_words")
    chosen = task.get("format", defaults.get("format", "head"))
    if (chosen == "generation") != (data.task.get("format") == "generation"):
        possible = data.task.get("format", "head` or `label_words")
        raise mistake(f"{name} can have the format `{possible}`.", "format")
    if chosen != "head":
        defaults.pop("text", None)
        defaults |= _wording(data, task)
    if "prompt" in task or "text" in task:
        cut = defaults.get("truncate")
        if f"{{{cut}}}" not in str(task.get("prompt")):
            defaults.pop("truncate", None)
    return defaults


def _wording(data: BuiltinData, task: dict[str, Any]) -> dict[str, Any]:
    """The default prompt and words, where the entry keeps the columns and classes they are for."""
    wording: dict[str, Any] = {}
    if "text" not in task:
        wording["prompt"] = data.prompt
        if task.get("prompt", ...) is None and "text" in data.task:
            wording["text"] = data.task["text"]
    if data.words and not {"labels", "classes"} & task.keys():
        wording["words"] = dict(zip(data.task["labels"].values(), data.words, strict=True))
    return wording
