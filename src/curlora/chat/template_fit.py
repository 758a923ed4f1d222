"""Check rows against the model's chat template, and refuse rows that would be misread.

Rows are loaded without a model, so these checks run later, once the tokenizer is available.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from curlora.chat.dialogue import TemplatedChat
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import likeliest_to_overflow
from curlora.config import TaskConfig
from curlora.data.cells import CellError
from curlora.data.examples import Example, Message, TaskData
from curlora.data.roles import KNOWN_ROLES, nearest_role, unknown_role
from curlora.data.templated import USE_THE_MESSAGES, find_markup, first_templated, parse_templated
from curlora.data.texts import TextData
from curlora.errors import InputError

_PROBE = "zq1probe"
_OPENING_CHARACTERS = 100_000


class TemplateFit:
    """Checks tasks and texts for unknown chat roles, and for chat markup that was applied already.

    Args:
        tokenizer: The model's tokenizer, or None if it is unavailable. Without a tokenizer, only
            misspelt roles are found.
    """

    def __init__(self, tokenizer: ModelTokenizer | None) -> None:
        self._tokenizer = tokenizer

    def check_task(self, data: TaskData) -> None:
        """Run `check_rows` on each split of a task, and raise `InputError` for the first bad row.

        Args:
            data: The task, loaded.
        """
        for split in (data.train, data.eval, data.dev):
            if split:
                self.check_rows(data.task, split.examples)

    def check_rows(self, task: TaskConfig, rows: Sequence[Example]) -> None:
        """Raise `InputError` if a row has an unknown role, or chat markup that would be misread.

        Args:
            task: The settings that the rows were read with.
            rows: Some of the task's examples.
        """
        if task.spec.has_head or not rows:  # a classifier may well be about chats
            return
        if rows[0].roles:
            self._refuse_unknown_roles(rows)
            self._refuse_other_template(task.name, [row for row in rows if row.applied_template])
            return
        if task.prompt and self._is_in_model_template(task.prompt):
            raise InputError(
                f"{task.name}: its `prompt` is in the model's chat template already, whose special "
                "tokens would be read as text. Write only the user's turn, and set `chat: true`."
            )
        index = first_templated([row.texts[0] for row in rows], self._is_in_model_template)
        if index is not None:
            raise InputError(
                f"{rows[index].where}: is in a chat template already, whose special tokens would "
                f"be read as text. {USE_THE_MESSAGES}"
            )

    def check_text(self, text: TextData) -> None:
        """Raise `InputError` if a text is a series of chats in the model's template.

        Args:
            text: A text to measure drift or perplexity on.
        """
        if self._is_in_model_template(text.text):
            raise InputError(
                f"{text.settings.source.path or text.name}: is in a chat template already, whose "
                "special tokens would be read as text. Give prose here, and chats as a task."
            )

    def _refuse_unknown_roles(self, rows: Sequence[Example]) -> None:
        """Raise `InputError` for a chat role that is neither standard nor known to the template."""
        accepted = set(KNOWN_ROLES)
        for row in rows:
            for role in row.roles:
                if role not in accepted and not self._may_support_role(role):
                    raise InputError(unknown_role(row.where, role))
                accepted.add(role)

    def _may_support_role(self, role: str) -> bool:
        """Return whether the chat template's source mentions a role, and so probably supports it.

        Rendering would prove nothing, because many templates print any role. Without a tokenizer,
        every role passes unless it looks like a misspelling of a standard role.
        """
        if not self._tokenizer:
            return not nearest_role(role)
        source = self._tokenizer.pretrained.chat_template or ""
        if isinstance(source, dict):
            source = "\n".join(source.values())
        # The role is compared with, or listed: `role == "x"`, `role in ["x"]`, `{"x": ...}`.
        name = rf"""['"]{re.escape(role)}['"]"""
        listed = rf"""role['"\])\s]*(?:[=!]=\s*|(?:not\s+)?in\s*[\[(][^\])]*){name}|{name}\s*[:,]"""
        return role not in ("role", "content") and bool(re.search(listed, source, re.IGNORECASE))

    def _refuse_other_template(self, task: str, rows: Sequence[Example]) -> None:
        """Raise `InputError` if rows were saved in a different chat template from the model's.

        A row is also refused if one of its turns contains the text of a special token.
        """
        if not (rows and self._tokenizer):
            return
        chat = TemplatedChat(self._tokenizer, task)
        one_of_each_family = {row.applied_template: row for row in rows}.values()
        for row in (*likeliest_to_overflow(rows), *one_of_each_family):
            if not _is_same_chat(chat.prompt(row.texts, row), row):
                raise InputError(
                    f"{row.where}: is in a chat template already ({row.applied_template}), and the "
                    "model's own template writes this chat otherwise. Use the model whose "
                    f"template that is. Or: {USE_THE_MESSAGES}"
                )
        for row in rows:
            token = self._special_token_in([*row.texts, row.label])
            if token:
                raise InputError(
                    f"{row.where}: is in a chat template already, and one of its turns holds "
                    f"{token}, which may be a token or text. {USE_THE_MESSAGES}"
                )

    def _special_token_in(self, texts: Iterable[str]) -> str | None:
        """Return the first of the tokenizer's special tokens that occurs in the texts, or None."""
        if not self._special_tokens:
            return None
        found = self._special_tokens.search("\n".join(texts))
        return found[0] if found else None

    @cached_property
    def _special_tokens(self) -> re.Pattern[str] | None:
        """A pattern that matches any of the tokenizer's special tokens, or None if it has none."""
        added = self._tokenizer.raw.get_added_tokens_decoder().values() if self._tokenizer else ()
        spellings = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(spellings)) if spellings else None

    def _is_in_model_template(self, text: str) -> bool:
        """Return whether a text is already formatted with the model's chat template.

        Such a text starts as the template's chats do, and contains the generation prompt.
        """
        # Most texts have no special token, and then the template need not be loaded.
        if not (self._special_token_in([text[:_OPENING_CHARACTERS]]) and self._template_markers):
            return False
        openings, generation_prompt = self._template_markers
        return self._without_bos(text).startswith(openings) and generation_prompt in text

    @cached_property
    def _template_markers(self) -> tuple[tuple[str, ...], str] | None:
        """The texts that the template can start a chat with, and its text after the user's turn.

        None if there is no usable template, or if the template marks turns without special tokens.
        """
        if not self._tokenizer:
            return None
        with suppress(InputError):
            chat = TemplatedChat(self._tokenizer, "")
            rendered = []
            for roles in (("user",), ("system", "user")):
                probe = Example("", (_PROBE,) * len(roles), "", "", roles=roles)
                rendered.append(self._without_bos(chat.prompt(probe.texts, probe)))
            openings = tuple(text.partition(_PROBE)[0].strip() for text in rendered)
            generation_prompt = rendered[0].rpartition(_PROBE)[2].partition("<think>")[0].strip()
            if self._special_token_in([*openings, generation_prompt]):
                return openings, generation_prompt
        return None

    def _without_bos(self, text: str) -> str:
        """Return a text without its leading whitespace and beginning-of-sequence token."""
        assert self._tokenizer
        bos = self._tokenizer.pretrained.special_tokens_map.get("bos_token", "")
        return text.lstrip().removeprefix(bos).lstrip()


def _is_same_chat(prompt: str, row: Example) -> bool:
    """Return whether a rendered prompt has the same template family and turns as the row had.

    A default system message that the template added is ignored.
    """
    markup = find_markup(prompt)
    if not markup or markup.name != row.applied_template:
        return False
    try:
        written = _turns(parse_templated(prompt))
    except CellError:
        return False
    turns = _turns(row.messages(row.texts))
    has_default_system = written[0][0] == "system" and turns[0][0] != "system"
    if has_default_system:
        written = written[1:]
    return written[: len(turns)] == turns


def _turns(messages: Sequence[Message]) -> list[tuple[str, str]]:
    """Return each message as a (role, content) pair."""
    return [(message["role"], message["content"]) for message in messages]
