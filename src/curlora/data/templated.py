"""Recognise text that has a chat template applied, and turn it back into messages.

Notebooks often save `tokenizer.apply_chat_template(chat, tokenize=False)` as a `text` column. Read
as plain text, its special tokens would be spelt out letter by letter. This module needs no model;
`chat.template_fit` then checks that the model's own template writes the same chat.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from curlora.data.cells import CellError
from curlora.data.examples import Message, spread
from curlora.data.old_reading import is_old_reading
from curlora.data.roles import ALIASES

USE_THE_MESSAGES = 'Give the rows that it was made from: "messages", or "prompt" and "completion".'

_SAMPLED_ROWS = 500
_MAX_TEMPLATED_SHARE = 0.1  # a corpus may quote a chat now and then
_BAR = "[|\uff5c]"  # DeepSeek's tokens have full-width bars
_START_TOKEN = rf"<s>|<bos>|<sop>|<BOS_TOKEN>|\[gMASK\]|<{_BAR}[^<>\s]+{_BAR}>"
_FIRST_TURNS = (
    r"(?:<\|[^<>\s]+>|<start_of_turn>)(?:system|developer|user)(?:[\r\n<:]|$)",
    rf"<{_BAR}(?:system|user|prompter)(?:_token)?{_BAR}>"
    rf"(?:[\r\n]|$|.*<{_BAR}(?:assistant|chatbot|end))",
    r"<\uff5cbegin.of.sentence\uff5c>.*<\uff5cuser\uff5c>",
    r"(?:\[INST\](?! (?:and|or) \[/)|\[SYSTEM_PROMPT\]|\[AVAILABLE_TOOLS\]).*\[/INST\]",
)
_OPENING = re.compile(
    rf"\s*(?:(?:{_START_TOKEN})\s*){{0,3}}(?:{'|'.join(_FIRST_TURNS)})", re.DOTALL | re.IGNORECASE
)
_BEFORE_FIRST_TURN = re.compile(rf"(?:{_START_TOKEN}|\s)*")
# What a notebook or a template puts between chats, or pads them with.
_BOUNDARIES = ("</s>", "<s>", "<eos>", "<|endoftext|>", "<|end_of_text|>")
# Llama 3.1 writes this into every system turn, and would write it a second time.
_DATES = re.compile(r"\ACutting Knowledge Date: .*\nToday Date: .*")
_TOOL_SYNTAX = re.compile(
    r"\AEnvironment: ipython|<\|python_tag\|>|<\|eom_id\|>|\[TOOL_CALLS\]|\[TOOL_RESULTS\]"
)
_THINKING = re.compile(r"<think>(.*?)(?:</think>(.*))?", re.DOTALL)
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_BRACKET_ROLES = {"INST": "user", "/INST": "assistant", "SYSTEM_PROMPT": "system"}


@dataclass(frozen=True)
class TemplateFamily:
    """How a family of chat templates marks its turns.

    Args:
        name: What messages call the family.
        header: Matches what opens a turn. Its one group is the role.
        ends: The tokens that close a turn.
        closes_user: Whether a user's turn is closed too, and not only followed by the next header.
    """

    name: str
    header: str
    ends: tuple[str, ...]
    closes_user: bool = True


_MARKUPS = (
    TemplateFamily("ChatML", r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|$)", ("<|im_end|>",)),
    TemplateFamily("Llama 3", r"<\|start_header_id\|>(\w+)<\|end_header_id\|>", ("<|eot_id|>",)),
    TemplateFamily("Gemma", r"<start_of_turn>(\w+)(?:\n|$)", ("<end_of_turn>",)),
    TemplateFamily("Gemma 4", r"<\|turn>(\w+)(?:\n|$)", ("<turn|>",)),
    TemplateFamily("Granite", r"<\|start_of_role\|>(\w+)<\|end_of_role\|>", ("<|end_of_text|>",)),
    TemplateFamily("Phi-3", r"<\|(system|user|assistant)\|>", ("<|end|>", "</s>", "<|endoftext|>")),
    TemplateFamily("Mistral", r"\[(/?INST|SYSTEM_PROMPT)\]", ("</s>", "[/SYSTEM_PROMPT]"), False),
)


def is_templated(cell: Any) -> bool:
    """Return whether a cell is a chat with a chat template already applied, judging by its start.

    Args:
        cell: Any cell. A text that only mentions a special token does not count.
    """
    return isinstance(cell, str) and not is_old_reading() and bool(_OPENING.match(cell))


def first_templated(
    cells: Sequence[Any], is_chat: Callable[[Any], bool] = is_templated
) -> int | None:
    """Return the index of the first cell with a chat template applied, or None.

    The result is None unless more than a tenth of a sample of the cells are templated.

    Args:
        cells: A column.
        is_chat: Tells whether one cell is templated.
    """
    sample = spread(cells, _SAMPLED_ROWS)
    if sum(map(is_chat, sample)) <= _MAX_TEMPLATED_SHARE * len(sample):
        return None
    return next(index for index, cell in enumerate(cells) if is_chat(cell))


def find_markup(text: str) -> TemplateFamily | None:
    """Return the template family whose turn header starts `text`, or None if no known one does.

    Args:
        text: A chat with a template applied.
    """
    for markup in _MARKUPS:
        header = re.search(markup.header, text.replace("\r\n", "\n"))
        if header and _BEFORE_FIRST_TURN.fullmatch(header.string[: header.start()]):
            return markup
    return None


def parse_templated(text: str) -> list[Message]:
    """Parse a chat with a template applied back into its messages.

    Raises `CellError` if the template is unknown, a turn is not closed, or a turn holds tool syntax
    or stray special tokens.

    Args:
        text: A whole chat, or a prompt that ends where the model starts to write.
    """
    markup = find_markup(text)
    if not markup:
        known = ", ".join(each.name for each in _MARKUPS)
        raise _unreadable_error(f"only these templates can be undone: {known}")
    pieces = re.split(markup.header, text.replace("\r\n", "\n"))
    turns = list(zip(pieces[1::2], pieces[2::2], strict=True))
    messages: list[Message] = []
    for number, (name, body) in enumerate(turns, start=1):
        role = _role(name)
        content = strip_end_tokens(body, markup)
        is_last_reply = role == "assistant" and number == len(turns)
        may_stay_open = is_last_reply or (role == "user" and not markup.closes_user)
        if content == body.strip() and not may_stay_open:
            raise _unreadable_error(f"its turn {number} does not end with {markup.ends[0]}")
        if any(end in content for end in markup.ends) or _TOOL_SYNTAX.search(content):
            raise _unreadable_error(
                f"its turn {number} holds tools, or tokens that belong to no turn"
            )
        messages += _turn_messages(role, content)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # the header after which the model starts to write
    return messages


def up_to_first_reply(text: str) -> str:
    """Return a templated chat as far as the end of its first reply to the user.

    Args:
        text: A chat with a template applied. It may be cut short, or have others packed after it.
    """
    markup = find_markup(text)
    if not markup:
        return text
    has_asked = False
    for header in re.finditer(markup.header, text):
        role = _role(header[1])
        if role == "assistant" and has_asked:
            end = re.compile("|".join(map(re.escape, markup.ends))).search(text, header.end())
            return text[: end.end()] if end else text
        has_asked = has_asked or role == "user"
    return text


def strip_end_tokens(text: str, markup: TemplateFamily) -> str:
    """Return a turn's text without its end-of-turn tokens and surrounding whitespace.

    Args:
        text: What follows the turn's header.
        markup: The family that the chat is written in.
    """
    end = len(text.rstrip())
    tokens = (*markup.ends, *_BOUNDARIES)
    while text.endswith(tokens, 0, end):
        end -= len(next(token for token in tokens if text.endswith(token, 0, end)))
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end].lstrip()


def reply_message(content: str) -> Message:
    """Return an assistant's message, moving a leading <think> block to `reasoning_content`.

    Args:
        content: The turn's text, without the tokens that close it.
    """
    thinking = _THINKING.fullmatch(content)
    if not thinking:
        return {"role": "assistant", "content": content}
    message = {"role": "assistant", "content": (thinking[2] or "").strip()}
    if thinking[1].strip():
        message["reasoning_content"] = thinking[1].strip()
    return message


def _role(name: str) -> str:
    """Return the role that a turn's header names."""
    return _BRACKET_ROLES.get(name) or ALIASES.get(name.lower(), name.lower())


def _turn_messages(role: str, content: str) -> list[Message]:
    """Return the messages that one turn of templated text was rendered from.

    An empty system turn gives none. A Llama 2 turn with <<SYS>> gives the system message too.
    """
    if role == "assistant":
        return [reply_message(content)]
    if role == "system":
        content = _DATES.sub("", content).strip()
        return [{"role": role, "content": content}] if content else []
    with_system = _LLAMA_2_SYSTEM.fullmatch(content)
    if with_system:
        system_text, user_text = with_system.groups()
        return [
            *_turn_messages("system", system_text),
            {"role": role, "content": user_text.strip()},
        ]
    return [{"role": role, "content": content}]


def _unreadable_error(reason: str) -> CellError:
    """Return the error for a templated chat that cannot be parsed back into messages."""
    return CellError(f"is in a chat template already, and {reason}. {USE_THE_MESSAGES}")
