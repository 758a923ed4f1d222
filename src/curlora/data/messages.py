"""Parse one cell into the messages or the tools that chat templates expect, from any layout."""

import json
from collections.abc import Sequence
from typing import Any

from curlora.data.cells import CellError, cell_text, label_key, parse_structure
from curlora.data.examples import Message
from curlora.data.roles import ALIASES, CALLING_ROLES
from curlora.data.templated import is_templated, parse_templated
from curlora.data.tool_calls import Call, as_call

# The keys of a message's author and text: OpenAI's and TRL's, ShareGPT's, and Gemini's.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"), ("role", "parts"), ("role", "text"))
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_A_CHAT = 'is not a chat. Write [{"role": "user", "content": "..."}, ...].'


def text_message(role: str, text: Any) -> Message:
    """Return a chat message with `role` as its author and `text` as its content."""
    return {"role": role, "content": text}


def parse_turns(cell: Any, role: str | None = None) -> list[Message]:
    """Return the messages in a cell.

    Args:
        cell: Messages, (question, answer) pairs, tool calls or a text; or any of them as JSON.
        role: The author of a bare text. Without one, a bare text is refused, unless it is a chat
            with a template applied.
    """
    if not role and is_templated(cell):
        return parse_templated(cell)
    value = parse_structure(cell)
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) == 1 and isinstance(items[0], list) and all(map(is_message, items[0])):
        items = items[0]
    if all(map(is_message, items)):
        return list(map(_normalize_message, items))
    if role == "assistant":
        reply = _reply_from_calls(items)
        if reply:
            return [reply]
    if role == "user" and all(map(_is_pair, items)):
        turns = []
        for question, answer in items:
            turns += [text_message("user", question), text_message("assistant", answer)]
        return turns
    if isinstance(cell, list | tuple | dict):
        raise CellError(_NOT_A_CHAT)
    text = cell_text(cell)
    if not text.strip():
        return []
    if not role:
        raise CellError(_NOT_A_CHAT)
    return [text_message(role, text)]


def parse_tools(cell: Any) -> list[Any]:
    """Return a cell's tools, each as {"type": "function", "function": schema}.

    Args:
        cell: A list of schemas, one schema, or either as JSON.
    """
    value = parse_structure(cell)
    if not isinstance(value, list | tuple | dict) and not cell_text(value).strip():
        return []
    tools = []
    items = value if isinstance(value, list | tuple) else [value]
    for tool in map(parse_structure, items):
        schema = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not (isinstance(schema, dict) and schema.get("name")):
            raise CellError('is not a list of tools. Write [{"name": ..., "parameters": ...}].')
        tools.append({"type": "function", "function": _without_nulls(schema)})
    return tools


def is_message(value: Any) -> bool:
    """Return whether `value` is a chat message in a known layout, such as ShareGPT's."""
    return _message_keys(value) is not None


def _message_keys(value: Any) -> tuple[str, str] | None:
    """Return the keys of a message's role and content, or None if `value` is not a message."""
    if not isinstance(value, dict):
        return None
    has_calls = value.get("tool_calls") or value.get("function_call")
    fitting = (keys for keys in _MESSAGE_KEYS if isinstance(value.get(keys[0]), str))
    return next((keys for keys in fitting if keys[1] in value or has_calls), None)


def _normalize_message(given: Any) -> Message:
    """Convert a message in any known layout to one with `role` and `content`.

    Tool calls, reasoning, a tool result's name and id, and `weight: 0` are kept if present.
    """
    role_key, content_key = _message_keys(given) or _MESSAGE_KEYS[0]
    role = given[role_key].strip().lower()
    fields = {"role": ALIASES.get(role, role), **_parse_content(given.get(content_key))}
    calls = parse_structure(given.get("tool_calls") or given.get("function_call"))
    if role in CALLING_ROLES:
        fields = {"role": "assistant", "content": ""}
        calls = parse_structure(given[content_key])
    if calls:
        fields["tool_calls"] = list(
            map(_parse_tool_call, calls if isinstance(calls, list) else [calls])
        )
    reasoning = next((given[key] for key in _REASONING_KEYS if given.get(key)), None)
    if reasoning:
        fields["reasoning_content"] = cell_text(reasoning)
    if fields["role"] == "tool":
        fields |= {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
    if label_key(given.get("weight")) == "0":
        fields["weight"] = 0
    return fields


def _parse_content(content: Any) -> Message:
    """Return a message's `content`, and any `reasoning_content`, from a text or a list of parts.

    A part that is not text, such as an image, raises `CellError`.
    """
    if isinstance(content, dict) and "type" not in content:  # what a tool returned
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    if not isinstance(content, list | tuple | dict):
        return {"content": cell_text(content)}
    texts: dict[str, list[str]] = {"content": []}
    for part in [content] if isinstance(content, dict) else content:
        part = _without_nulls(part) if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or next(iter(part), "text"))
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS):
            raise CellError(
                f'has a part of the type "{kind}", and only text is read. Remove it, or the row.'
            )
        key = "content" if kind in _TEXT_PARTS else "reasoning_content"
        texts.setdefault(key, []).append(cell_text(part.get("text", part.get(kind))))
    return {key: "\n".join(parts) for key, parts in texts.items()}


def _parse_tool_call(given: Any) -> dict[str, Any]:
    """Return a tool call as {"type": "function", "function": call}, or raise `CellError`."""
    call = as_call(given)
    if not call:
        raise CellError(
            'has a tool call that cannot be read. Write {"name": ..., "arguments": {...}}, with '
            "valid JSON as the arguments."
        )
    call["arguments"] = _without_nulls(call["arguments"])
    tool_call = {"type": "function", "function": call}
    if given.get("id"):
        tool_call["id"] = given["id"]
    return tool_call


def _reply_from_calls(items: Sequence[Any]) -> Message | None:
    """Return an assistant's message for a bare list of tool calls, as xLAM and BFCL give them.

    Returns None if `items` are not all calls. BFCL lists several accepted values for each argument:
    the message calls with the first, and keeps them all under `accepted`.
    """
    turn: Message = {"role": "assistant", "content": ""}
    if all(map(as_call, items)):
        return turn | {"tool_calls": list(map(_parse_tool_call, items))}
    if not all(map(_is_bfcl_call, items)):
        return None
    calls: list[Call] = [{"name": n, "arguments": a} for item in items for n, a in item.items()]
    first = [call | {"arguments": _first_accepted(call["arguments"])} for call in calls]
    accepted = [call | {"arguments": _any_accepted(call["arguments"])} for call in calls]
    return turn | {"tool_calls": list(map(_parse_tool_call, first)), "accepted": accepted}


def _is_bfcl_call(item: Any) -> bool:
    """Return whether `item` has BFCL's layout of a call, {name: {argument: [accepted values]}}.

    An accepted value of "" means that the argument may be left out.
    """
    arguments = next(iter(item.values())) if isinstance(item, dict) and len(item) == 1 else None
    return isinstance(arguments, dict) and all(isinstance(v, list) for v in arguments.values())


def _first_accepted(value: Any) -> Any:
    """Replace each of BFCL's lists of accepted values by its first value, dropping any ""."""
    if isinstance(value, dict):
        first = {k: v[0] if v and isinstance(v, list) else v for k, v in value.items()}
        return {key: _first_accepted(item) for key, item in first.items() if item != ""}
    return list(map(_first_accepted, value)) if isinstance(value, list) else value


def _any_accepted(value: Any) -> Any:
    """Rewrite each of BFCL's lists of accepted values as {"$any": [values]}, for `same_calls`."""
    if isinstance(value, dict):
        options = {k: v if v and isinstance(v, list) else [v] for k, v in value.items()}
        return {key: {"$any": _any_accepted(items)} for key, items in options.items()}
    return list(map(_any_accepted, value)) if isinstance(value, list) else value


def _is_pair(item: Any) -> bool:
    """Return whether `item` is a (question, answer) pair of two strings."""
    return isinstance(item, list | tuple) and [type(text) for text in item] == [str, str]


def parse_first_release_chat(cell: Any) -> list[Message]:
    """Parse a chat as the first release did, keeping only each message's role and content."""
    try:
        turns = parse_structure(cell) or ()
        # Slicing raises for content such as None or a number.
        return [{"role": t["role"].strip().lower(), "content": t["content"][:]} for t in turns]
    except (KeyError, TypeError, AttributeError):
        raise CellError(_NOT_A_CHAT) from None


def _without_nulls(value: Any) -> Any:
    """Drop the keys that Parquet and `datasets` add, as nulls, because another row has them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
