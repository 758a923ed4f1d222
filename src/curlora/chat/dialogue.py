"""Join a prompt and its answer into tokens, as plain text or as a chat, and read a reply back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from curlora.chat.chat_template import ChatTemplate, TemplateError
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.data.answers import THINKING_TAGS, without_thinking
from curlora.data.examples import Example
from curlora.data.texts import start_tokens
from curlora.errors import InputError

# A private-use character. Inserted into a special token's text, it makes that text ordinary text.
_ESCAPE = "\U0010fffd"
_CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>")  # gpt-oss, Gemma 4, GLM
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_TAG = re.compile(r"<[^<>]*>|\[/?\w+\]")


@dataclass(frozen=True)
class Request:
    """One prompt, both as a server is sent it and as the model should then read it.

    Args:
        text: The whole prompt. For a chat, that is what the template renders.
        tokens: Its token ids.
        messages: For a chat, its turns in the form of OpenAI's API. Empty for plain text.
        tools: The schemas of the tools that the model may call.
    """

    text: str
    tokens: list[int]
    messages: Sequence[Any] = ()
    tools: Sequence[Any] = ()


class PlainText:
    """Encodes prompts and answers without a chat template: the answer just continues the prompt.

    This is also the base class of `TemplatedChat`.
    """

    lead = ""
    """What the model writes before every answer."""
    closing = ""
    """What the model writes after every answer, before the end token."""
    may_think = False

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._start = start_tokens(tokenizer.raw)
        self.end_token: int | None = tokenizer.pretrained.eos_token_id
        """The token that an answer is trained to end with."""
        self.end_tokens = {*tokenizer.end_tokens, self.end_token} - {None}
        """Every token at which the model stops writing."""

    @property
    def notices(self) -> list[str]:
        """Messages for the user about how prompts were changed. Plain text has none."""
        return []

    def prompt(self, texts: Sequence[str], example: Example) -> str:
        """Return `texts[0]` as the prompt, without trailing spaces. `example` is unused."""
        return texts[0].rstrip(" ")  # a space belongs to the token after it

    def request(self, texts: Sequence[str], example: Example) -> Request:
        """Return what a server is sent in order to read `prompt` of the same arguments."""
        text = self.prompt(texts, example)
        return Request(text, self.tokens(text))

    def with_answer(self, prompt: str, answer: str) -> str:
        """Return the prompt followed by the answer, with a space between them if they need one."""
        needs_space = bool(answer) and not (prompt[-1:].isspace() or answer[:1].isspace())
        return f"{prompt} {answer}" if needs_space else prompt + answer

    def with_reply(self, prompt: str, answer: str, example: Example) -> list[int]:
        """Return the token ids of the prompt, the answer and the end token. `example` is unused."""
        end = [] if self.end_token is None else [self.end_token]
        return self.tokens(self.with_answer(prompt, answer)) + end

    def tokens(self, text: str) -> list[int]:
        """Return the token ids of a text, after the tokenizer's start tokens if it has any."""
        return self._start + self._encode_literally(text)

    def read(self, tokens: list[int], is_whole: bool) -> tuple[str, str]:
        """Decode a generated reply, and remove any thinking from its start.

        Args:
            tokens: The generated token ids.
            is_whole: Whether the reply ended before the token limit. Only chats use this.
        Returns:
            The full reply and the bare answer, which in plain text are the same string.
        """
        text = without_thinking(self._tokenizer.raw.decode(tokens))
        return text, text

    def forced_lead(self, has_tools: bool) -> list[int]:
        """Return the tokens that make a model answer at once. Plain text needs none."""
        return []

    @property
    def sample_call(self) -> list[int]:
        """The tokens of a typical tool call, as the model is to write it. Plain text has none."""
        return []

    def thought(self, text: str) -> str:
        """Return the reasoning that a reply starts with. For plain text, this is always empty."""
        return ""

    def _encode_literally(self, text: str) -> list[int]:
        """Tokenize text as ordinary text, without adding or recognising any special token."""
        return list(self._tokenizer.raw.encode(text, add_special_tokens=False).ids)


class TemplatedChat(PlainText):
    """Encodes prompts and answers with the model's chat template.

    The template decides every special token, BOS included.

    Args:
        tokenizer: The model's tokenizer, which must have a chat template.
        task: The task's name, for error messages.
    """

    def __init__(self, tokenizer: ModelTokenizer, task: str) -> None:
        super().__init__(tokenizer)
        template = _load_template(tokenizer, task)
        self._template = template
        added = tokenizer.raw.get_added_tokens_decoder()
        self._special_ids = {token.content: id for id, token in added.items() if token.special}
        spellings = sorted(self._special_ids, key=len, reverse=True) or [_ESCAPE * 2]
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings))})")

        opener, between = template.around_thinking or ("", "")
        self.lead = template.lead
        self.may_think = bool(between) or tokenizer.thinks_unasked
        closer = _TAG.search(between)
        template_tags = [(opener.strip(), closer[0])] if opener.strip() and closer else []
        self._thinking_tags = [*THINKING_TAGS, *template_tags]
        self._find_ends(inside=set(self._special_pattern.findall(self.lead + opener + between)))

    def _find_ends(self, inside: set[str]) -> None:
        """Set `end_token`, `end_tokens` and `closing` from what the template puts after a reply.

        Args:
            inside: Special tokens that also occur inside a reply, and so cannot end it.
        """
        trailer = self._template.trailer
        last = [token for token in self._special_pattern.findall(trailer) if token not in inside][
            :1
        ]
        earlier = self._special_pattern.findall(self._template.between_turns)[:1]
        ends = [self._special_ids[token] for token in (*last, *earlier) if token not in inside]
        if last or self.end_tokens.intersection(ends):
            self.end_token = ends[0]
        self.closing = (trailer.partition(last[0])[0] if last else trailer).rstrip()
        self.end_tokens |= {*ends, *(self._special_ids.get(token) for token in _CALL_ENDS)} - {None}
        self.end_tokens -= {self._special_ids[token] for token in inside}

    @property
    def notices(self) -> list[str]:
        """Messages for the user about parts of chats that were rewritten or left out so far."""
        return list(self._template.notices)

    def prompt(self, texts: Sequence[str], example: Example) -> str:
        """Render a chat with the template, up to where the model's reply starts.

        Args:
            texts: The text of each turn, which may have been truncated.
            example: Supplies the turns' roles and the tools.
        Raises:
            InputError: The template refuses the chat.
        """
        messages, tools = self._escape_specials([example.messages(texts), example.tools])
        try:
            return self._template.prompt(messages, tools)
        except TemplateError as error:
            raise InputError(f"{example.where}: the chat template refuses it: {error}") from None

    def request(self, texts: Sequence[str], example: Example) -> Request:
        """Return what a server is sent in order to read `prompt` of the same arguments."""
        text = self.prompt(texts, example)
        messages, tools = self._template.for_server(example.messages(texts), example.tools)
        return Request(text.replace(_ESCAPE, ""), self.tokens(text), messages, tools)

    def with_answer(self, prompt: str, answer: str) -> str:
        """Return the rendered prompt, the template's `lead` and the answer, with no end token."""
        return f"{prompt}{self.lead}{self._escape_specials(answer)}"

    def with_reply(self, prompt: str, answer: str, example: Example) -> list[int]:
        """Return the token ids of a rendered prompt and the whole reply, with its end token.

        Args:
            prompt: The text that `prompt` returned.
            answer: The text of the reply.
            example: Supplies any reasoning and tool calls that the reply has.
        """
        message = example.reply(answer)
        try:
            written = self._template.reply(self._escape_specials(message))
        except TemplateError as error:
            raise InputError(f"{example.where}: the chat template refuses it: {error}") from None
        trailer = self._template.trailer
        end = self.end_token
        if trailer and written.endswith(trailer):
            written = written.removesuffix(trailer) + self.closing
        elif "tool_calls" in message:
            call_ends = [token for token in _CALL_ENDS if token in self._special_ids]
            if call_ends:
                # Prefer the token that the rendered reply already ends with.
                token = sorted(call_ends, key=written.endswith)[-1]
                written = written.removesuffix(token)
                end = self._special_ids[token]
        return self.tokens(prompt + written) + ([] if end is None else [end])

    def tokens(self, text: str) -> list[int]:
        """Return the token ids of a rendered chat. Escaped special tokens stay ordinary text."""
        if _ESCAPE not in text:
            return list(self._tokenizer.with_specials.encode(text, add_special_tokens=False).ids)
        tokens = []
        for piece in self._special_pattern.split(text):
            special = self._special_ids.get(piece)
            tokens += (
                self._encode_literally(piece.replace(_ESCAPE, "")) if special is None else [special]
            )
        return tokens

    def read(self, tokens: list[int], is_whole: bool) -> tuple[str, str]:
        """Decode a generated reply, and remove any thinking from its start.

        Args:
            tokens: The generated token ids.
            is_whole: Whether the reply ended before the token limit.
        Returns:
            The reply with its special tokens, and the bare answer without the template's markup.
            Both are empty if the reply was cut off during thinking.
        """
        text = self._tokenizer.raw.decode(tokens, skip_special_tokens=False)
        if self._template.opens_thinking and not is_whole and "</think>" not in text:
            return "", ""
        written = answer = without_thinking(text, self._thinking_tags)
        header = without_thinking(self.lead, self._thinking_tags).strip()
        if header:
            answer = without_thinking(answer.split(header, 1)[-1])
        if self.closing:
            answer = answer.partition(self.closing.strip())[0]
        # Remove the special tokens that were generated, but keep text that merely spells one.
        answer = self._special_pattern.sub(
            lambda match: "" if self._special_ids[match[0]] in tokens else match[0], answer
        )
        if self.lead or self.may_think:
            answer = answer.lstrip()
        return written, answer

    def forced_lead(self, has_tools: bool) -> list[int]:
        """Return the tokens that make a model answer at once, without thinking first.

        Args:
            has_tools: Whether the model may call a tool. Some templates start a call otherwise
                than an answer, and nothing can be forced on those.
        """
        if self._tokenizer.thinks_unasked:
            return self.tokens(_EMPTY_THOUGHT)
        if not self.lead.strip() or (has_tools and not self._call_text.startswith(self.lead)):
            return []
        return self.tokens(self.lead)

    @property
    def sample_call(self) -> list[int]:
        """The tokens of a typical tool call, as the model is to write it."""
        return self.tokens(self._call_text.removesuffix(self._template.trailer))

    @cached_property
    def _call_text(self) -> str:
        """A typical tool call as the template writes it, or "" if the template refuses it."""
        function = {"name": "get_weather", "arguments": {"city": "Buenos Aires"}}
        calls = [{"type": "function", "function": function}]
        try:
            return self._template.reply({"role": "assistant", "content": "", "tool_calls": calls})
        except TemplateError:
            return ""

    def thought(self, text: str) -> str:
        """Return the reasoning that a reply's text starts with, finished or not, or "" if none."""
        for opener, closer in self._thinking_tags:
            if text.lstrip().startswith(opener):
                return text.partition(opener)[2].partition(closer)[0].strip()
        return text.partition("</think>")[0].strip() if self._template.opens_thinking else ""

    def _escape_specials(self, value: Any) -> Any:
        """Return a user's string, list or dict with the text of every special token escaped.

        `tokens` then encodes the escaped text as ordinary text.
        """
        if isinstance(value, dict):
            return {key: self._escape_specials(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_specials, value))
        return self._special_pattern.sub(_escaped, value) if isinstance(value, str) else value


def _escaped(found: re.Match[str]) -> str:
    """Return a matched special token with an escape character inserted, except for think tags."""
    is_thinking = found[0] in ("<think>", "</think>")  # data spells a reply's reasoning with them
    return found[0] if is_thinking else found[0][0] + _ESCAPE + found[0][1:]


def _load_template(tokenizer: ModelTokenizer, task: str) -> ChatTemplate:
    """Return the tokenizer's `ChatTemplate`, or raise `InputError` if it is absent or unusable."""
    pretrained = tokenizer.pretrained
    if not pretrained.chat_template:
        raise InputError(
            f"{task}: the model has no chat template. Use a chat model, or a plain `prompt`."
        )
    variables = pretrained.special_tokens_map | tokenizer.template_arguments
    try:
        return ChatTemplate(pretrained.chat_template, variables)
    except TemplateError as error:
        raise InputError(
            f"{task}: the model's chat template cannot be split into a prompt and a reply: "
            f"{error}. Correct the template, or write the prompt out with `prompt` and no `chat`."
        ) from None
