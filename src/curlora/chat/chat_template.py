"""Render chats with a model's template, and find the reply in what it renders.

Nothing here knows a template by name. Each is asked to render small probe chats, and the result
shows what it puts around an answer, and which parts of a chat it has no place for.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from curlora.data.examples import Message
from curlora.data.tokenization import common_prefix_length
from curlora.data.tool_calls import as_call

_TODAY = datetime(2024, 7, 26)  # some templates insert the date, and results must not depend on it
TODAY = "curlora_today"
"""The template argument that gives another date, in ISO format."""
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TOOLS_AS_TEXT = (
    "You may call these tools:\n{tools}\nTo call one, write "
    '<tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>.'
)

# Placeholder texts for the probe chats, which are easy to find in what a template renders.
_ASKED = "zq1asked"
_SAID = "zq2said"
_THOUGHT = "zq3thought"
_OTHER = "zq4other"
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _SAID}
_ARGUMENTS = {"x": "y"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {
    "type": "function",
    "function": {"name": _OTHER, "description": "x", "parameters": _SCHEMA},
}


class TemplateError(Exception):
    """The template refuses a chat, or its reply cannot be told from its prompt."""


class ChatTemplate:
    """Renders prompts and replies with a model's Jinja chat template.

    Args:
        source: The Jinja text, or several by name, of which "tool_use" serves chats with tools.
        variables: The special tokens' spellings, and arguments such as `enable_thinking`.
    """

    def __init__(self, source: str | Mapping[str, str], variables: Mapping[str, Any]) -> None:
        sources = {"default": source} if isinstance(source, str) else source
        today = _date(variables)
        self._sources = {
            name: _ASKS_DATE.sub(lambda call: repr(today.strftime(call[2])), text)
            for name, text in sources.items()
        }
        self._variables = {"date_string": date_string(variables), **variables}
        self._known_roles = {"user": True, "assistant": True}
        self.notices: dict[str, None] = {}
        """What had to be written in another way or left out, in the chats rendered so far."""
        self._needs_parts = False  # the probe on the next line reads this
        self._needs_parts = _ASKED not in self._probe([_QUESTION])
        self._opening = self._render([_QUESTION], open_turn=True)
        self.opens_thinking = self._opening.rstrip().endswith("<think>")
        written = self._after_prompt(_ANSWER)
        if written.count(_SAID) != 1:
            raise TemplateError("it does not write the reply once, as it is")
        self.lead, _, self.trailer = written.partition(_SAID)
        """What the model writes before an answer, such as an empty think block, and after it."""

    @cached_property
    def around_thinking(self) -> tuple[str, str] | None:
        """The template's text before a reply's reasoning, and between reasoning and answer.

        None if the template has no place for reasoning.
        """
        thinking = _ANSWER | dict.fromkeys(_REASONING_KEYS, _THOUGHT)
        if not (
            self.opens_thinking or self._probe([_QUESTION, thinking]).startswith(self._opening)
        ):
            return None
        found = re.match(f"(.*?){_THOUGHT}(.*){_SAID}", self._after_prompt(thinking), re.DOTALL)
        return (found[1], found[2]) if found else None

    @cached_property
    def between_turns(self) -> str:
        """The text that the template puts between an answer and the user's next message."""
        chat = self._probe([_QUESTION, _ANSWER, _QUESTION], open_turn=True)
        return chat.partition(_SAID)[2].partition(_ASKED)[0]

    def prompt(self, messages: list[Message], tools: list[Any]) -> str:
        """Render a chat, and return the text up to where the model's reply starts.

        Args:
            messages: The turns before the reply.
            tools: The schemas of the tools that the model may call.
        """
        return self._render(*self._in_own_terms(messages, tools), open_turn=True)

    def for_server(self, messages: list[Message], tools: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the messages and tools that make a server with this template render `prompt`."""
        messages, tools = self._in_own_terms(messages, tools)
        for message in messages:
            calls = message.get("tool_calls")
            if calls and self._arguments_as is dict:  # OpenAI's API takes them as JSON text
                message["tool_calls"] = _with_arguments_as(str, calls)
        return messages, tools

    def as_served(self, messages: Sequence[Message], tools: Sequence[Any]) -> str:
        """Render what `for_server` returned as a server would, which drops what has no place."""
        chat = list(map(dict, messages))
        for message in chat:
            if message.get("tool_calls") and self._arguments_as is dict:
                calls = message["tool_calls"]
                message["tool_calls"] = [call | {"function": as_call(call)} for call in calls]
        return self._render(chat, list(tools), open_turn=True)

    def _in_own_terms(
        self, messages: list[Message], tools: list[Any]
    ) -> tuple[list[Message], list[Any]]:
        """Return a chat in which whatever the template has no place for is written as text."""
        if tools and not self._takes_tools:
            self._add_notice("has no place for tools, so they are listed in the system message")
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            system_text = _TOOLS_AS_TEXT.format(tools=listed)
            if messages[0]["role"] == "system":
                system_text = "\n\n".join([messages[0]["content"], system_text])
                messages = messages[1:]
            messages = [{"role": "system", "content": system_text}, *messages]
            tools = []
        return self._with_known_roles(messages), tools

    def reply(self, message: Message) -> str:
        """Return the text of a reply after the prompt: reasoning, answer, calls and `trailer`.

        Args:
            message: An assistant's turn.
        """
        inline = re.fullmatch(r"\s*<think>(.*?)</think>(.*)", message["content"], re.DOTALL)
        if inline and self.around_thinking:
            message = message | {
                "reasoning_content": inline[1].strip(),
                "content": inline[2].strip(),
            }
        if message.get("reasoning_content") and not self.around_thinking:
            self._add_notice(
                "has no place for the replies' reasoning, so it is not trained on (if the model "
                "thinks on request, set `enable_thinking: true` in `model.chat_template_kwargs`)"
            )
            message = message | {"reasoning_content": None}
        message = self._adapt_message(message)
        if message.get("tool_calls"):
            return self._after_prompt(message)
        lead = self.lead
        if self.around_thinking and message.get("reasoning_content"):
            lead = str(message["reasoning_content"]).join(self.around_thinking)
        return f"{lead}{message['content']}{self.trailer}"

    def sample_chats(self) -> list[str]:
        """Return a fixed set of probe chats rendered by this template, for comparing templates."""
        system, result = ({"role": role, "content": _OTHER} for role in ("system", "tool"))
        thinking = _ANSWER | dict.fromkeys(_REASONING_KEYS, _THOUGHT)
        spaced = [turn | {"content": f" {_OTHER}\n"} for turn in (_QUESTION, _ANSWER)]
        chats = [
            [_QUESTION],
            [system, _QUESTION, _ANSWER],
            [*spaced, _QUESTION, thinking],
            [_QUESTION, thinking, _QUESTION],
            [_QUESTION, _tool_call_probe(dict), result],
        ]
        return [
            self._probe(chat, tools, open_turn=open_turn)
            for chat in chats
            for tools in (None, [_TOOL])
            for open_turn in (False, True)
        ]

    def _after_prompt(self, reply: Message) -> str:
        """Render a probe question with `reply`, and return the text that follows the prompt.

        Raises:
            TemplateError: The rendered chat does not start with the rendered prompt.
        """
        whole = self._render([_QUESTION, reply])
        opening = self._opening
        shared = opening[: common_prefix_length(whole, opening)]
        if shared != opening:
            shared = re.sub(r"<[^<>]*$", "", shared)  # not in the middle of a tag
        # Many templates open a thought for the model, which they leave out of a finished turn.
        only_in_prompt = opening.removeprefix(shared).strip()
        is_thought = re.search("think|thought", only_in_prompt) or not only_in_prompt
        if not (is_thought and _ASKED in shared):
            raise TemplateError("a chat with its reply does not start as the prompt alone does")
        written = whole.removeprefix(shared)
        if self.opens_thinking and "</think>" not in written:
            thought = reply.get("reasoning_content") or ""
            return f"{thought}\n</think>\n\n{written}" if thought else f"</think>{written}"
        return written

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        """Return the messages, with each role that the template refuses or drops made a user turn.

        A converted message is joined with the user turns next to it.
        """
        known: list[Message] = []
        previous_was_moved = False
        for message in map(self._adapt_message, messages):
            role = message["role"]
            is_moved = not self._takes_role(role)
            if is_moved:
                self._add_notice(f"has no `{role}` turn, so that text goes into the user's")
                message = {"role": "user", "content": message["content"]}
            both_are_user = bool(known) and known[-1]["role"] == message["role"] == "user"
            if both_are_user and (previous_was_moved or is_moved):
                known[-1] = message | {"content": f"{known[-1]['content']}\n\n{message['content']}"}
            else:
                known.append(message)
            previous_was_moved = is_moved
        return known

    def _adapt_message(self, message: Message) -> Message:
        """Return a copy of a message with its reasoning and tool calls in this template's form.

        If the template drops tool calls, they are appended to the content as JSON.
        """
        message = {key: value for key, value in message.items() if value is not None}
        thought = message.get("reasoning_content")
        if thought:
            message |= dict.fromkeys(_REASONING_KEYS, thought)
        calls = message.pop("tool_calls", None)
        if calls and self._arguments_as is None:
            self._add_notice(
                "has no place for tool calls, so they are written as JSON in <tool_call> tags"
            )
            texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            parts = [message["content"], *(f"<tool_call>{text}</tool_call>" for text in texts)]
            message["content"] = "\n".join(filter(None, parts))
        elif calls:
            message["tool_calls"] = _with_arguments_as(self._arguments_as, calls)
        return message

    @cached_property
    def _arguments_as(self) -> type | None:
        """The type that the template needs for a tool call's arguments: `dict` or `str` (JSON).

        None if the template drops tool calls.
        """
        for kind in (dict, str):
            if _OTHER in self._probe([_QUESTION, _tool_call_probe(kind)]):
                return kind
        return None

    @cached_property
    def _takes_tools(self) -> bool:
        """Whether the template writes the available tools into the prompt."""
        return _OTHER in self._probe([_QUESTION], [_TOOL], open_turn=True)

    def _takes_role(self, role: str) -> bool:
        """Return whether the template renders messages with this role. The answer is cached."""
        if role not in self._known_roles:
            turn = {"role": role, "content": _THOUGHT}
            chat: list[Message] = [turn, _QUESTION]
            if role == "tool":
                before = _tool_call_probe(self._arguments_as) if self._arguments_as else _ANSWER
                chat = [_QUESTION, before, turn | {"name": _OTHER, "tool_call_id": "call00000"}]
            self._known_roles[role] = _THOUGHT in self._probe(chat, open_turn=True)
        return self._known_roles[role]

    def _add_notice(self, problem: str) -> None:
        """Add a notice about a limit of the chat template to `notices`, without duplicates."""
        self.notices[f"the chat template {problem}."] = None

    def _probe(self, messages: Any, tools: Any = None, *, open_turn: bool = False) -> str:
        """Return a rendered chat, or an empty string if the template refuses the chat."""
        try:
            return self._render(messages, tools, open_turn=open_turn)
        except TemplateError:
            return ""

    def _render(self, messages: Any, tools: Any = None, *, open_turn: bool = False) -> str:
        """Render messages with the Jinja template, or raise `TemplateError` if the template fails.

        With `open_turn`, the text ends with the generation prompt that opens the model's turn.
        """
        from transformers.utils.chat_template_utils import render_jinja_template

        if self._needs_parts:  # as the templates of models that also see images do
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        try:
            rendered = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=self._sources[name],
                add_generation_prompt=open_turn,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(" ".join(str(error).split())[:300]) from None
        return str(rendered[0][0])


def date_string(variables: Mapping[str, Any]) -> str:
    """Return the `date_string` that Llama's templates are given, along with these variables."""
    return _date(variables).strftime("%d %b %Y")


def _date(variables: Mapping[str, Any]) -> datetime:
    return datetime.fromisoformat(variables[TODAY]) if TODAY in variables else _TODAY


def _tool_call_probe(kind: type) -> Message:
    """Return a probe assistant message that calls a tool, with arguments of the type `kind`."""
    calls = [{"type": "function", "function": {"name": _OTHER, "arguments": _ARGUMENTS}}]
    return {"role": "assistant", "content": "", "tool_calls": _with_arguments_as(kind, calls)}


def _with_arguments_as(kind: type | None, calls: list[Any]) -> list[Any]:
    """Return copies of tool calls, with their arguments as JSON text if `kind` is `str`.

    A call without an id gets one, of the nine characters that Mistral's template demands.
    """
    converted = []
    for number, call in enumerate(calls):
        function = call["function"]
        if kind is str:
            function = function | {
                "arguments": json.dumps(function["arguments"], ensure_ascii=False)
            }
        converted.append({"id": f"call{number:05}", **call, "function": function})
    return converted
