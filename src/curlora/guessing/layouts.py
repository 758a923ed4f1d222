"""Recognise a table's layout, and say which columns are the input and which the answer."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from curlora.data.cells import parse_structure
from curlora.data.chats import SYSTEM_COLUMNS, TOOL_COLUMNS
from curlora.data.giveaways import label_leak
from curlora.data.roles import KNOWN_ROLES
from curlora.data.tables import name_words
from curlora.guessing.columns import Column, Columns
from curlora.names import format_names

# Each table of names is in order of preference.
_LABELS = (
    *("label", "labels", "class", "target", "category", "sentiment", "polarity", "intent"),
    *("topic", "queue", "tag", "rating", "stars"),
)
_TEXTS = (
    *("text", "sentence", "sentence 1", "sentence 2", "premise", "hypothesis", "title", "subject"),
    *("body", "content", "review", "message", "comment", "description", "tweet", "prompt"),
    *("instruction", "input", "context", "question", "problem", "query", "passage", "article"),
    *("document", "dialogue", "story", "stem", "ctx", "goal", "inputs"),
)
_CHATS = ("messages", "conversations", "conversation", "chosen")
_REPLIES = (
    *("chosen", "answer", "answers", "completion", "response", "output", "ground truth"),
    *("correct answer", "solution", "reply", "assistant", "targets"),
)
_MAYBE_REPLIES = ("summary", "highlights", "target", "translation")  # or else an input, or a label
_OPTIONS = ("choices", "options", "endings", "candidates")
_RIGHT_OPTIONS = (
    *("answer key", "answer", "label", "correct", "correct answer", "correct option", "gold"),
    *("answer idx", "answer index", "cop", "target"),
)
_ONE_OPTION = re.compile(
    r"(?i)(?:((?:option|choice|answer|ending|sol|opt|op)s?)[ _.-]?[a-j\d]|[a-j])"
)
KNOWN_NAMES = (*_LABELS, *_TEXTS, *_CHATS, *_REPLIES, *_MAYBE_REPLIES)


@dataclass
class Layout:
    """The settings guessed for a task from its table's columns.

    Args:
        settings: Entries for the task, such as `format`, `text` and `label`.
        remarks: Comments for the user, keyed by the setting that each is about.
        where: A row filter for the task's sources, as column name to required value.
    """

    settings: dict[str, Any]
    remarks: dict[str, str] = field(default_factory=dict)
    where: dict[str, Any] = field(default_factory=dict)


def guess_layout(columns: Columns, has_template: bool) -> Layout | None:
    """Return the task settings for the first known layout that fits the columns, or None.

    Args:
        columns: The table's columns.
        has_template: Whether the model has a chat template.
    """
    for recognise in _LAYOUTS:
        layout = recognise(columns)
        if layout:
            break
    else:
        return None
    if layout.settings.get("format") == "generation":
        for column in columns.named(("label", "kto tag")):
            if {text.lower() for text in column.values} == {"true", "false"}:
                layout.where[column.name] = True
        _choose_prompt_form(layout.settings, columns, has_template)
    return layout


def _whole_chats(columns: Columns) -> Layout | None:
    """Return a chat layout if a column holds whole conversations as messages, or else None.

    This covers OpenAI's and TRL's `messages`, ShareGPT, and preference pairs of whole chats.
    """
    for column in (*columns.named(_CHATS), *columns.all):
        if not column.is_templated and _holds_whole_chats(column):
            return _chat_layout(column)
    return None


def _templated_chats(columns: Columns) -> Layout | None:
    """Return a chat layout if a column holds conversations rendered with a chat template.

    Returns None otherwise, or if a label column shows that they are texts to classify.
    """
    if columns.named(_LABELS[:2]):
        return None
    for column in (*columns.named((*_CHATS, "text")), *columns.all):
        if column.is_templated and _holds_whole_chats(column):
            layout = _chat_layout(column)
            layout.remarks["format"] = f"{column.name} has a chat template applied, which is undone"
            return layout
    return None


def _holds_whole_chats(column: Column) -> bool:
    """Return whether a column holds conversations that end in a reply to train on."""
    # An unknown role may be a reply that is misspelt, which reading the task will name.
    prompting = set(KNOWN_ROLES) - {"assistant"}
    answered = [c for c in column.chats if len(c) > 1 and c[-1]["role"] not in prompting]
    is_whole = 2 * len(answered) > len(column.chats) or (answered and column.key == "messages")
    return bool(is_whole) and column.key not in ("history", "rejected")


def _chat_layout(column: Column) -> Layout:
    """Return the layout that trains on a chat column: on all replies, unless it is `chosen`."""
    replies = {} if column.key == "chosen" else {"replies": "all"}
    return Layout({"format": "generation", "messages": column.name, **replies})


def _multiple_choice(columns: Columns) -> Layout | None:
    """Return a multiple-choice layout if there are options and a correct answer, or else None.

    The options are one list column or a column each, as in MMLU, ARC and HellaSwag.
    """
    listed = [c for c in columns.named(_OPTIONS) if isinstance(parse_structure(c.cells[0]), list)]
    listed += [c for c in columns.all if c.name in ("choices.text", "options.text")]
    lettered = defaultdict(list)
    # In the order of their letters, which the answers name, and not of the file's columns.
    for column in sorted(columns.all, key=lambda column: column.name[-1:].lower()):
        found = _ONE_OPTION.fullmatch(column.name)
        if found:
            lettered[found[1]].append(column)
    options = listed[:1] or next((group for group in lettered.values() if len(group) > 1), [])
    distractors = [column for column in columns.all if column.key.startswith("distractor")]
    if distractors:
        options = [
            *distractors,
            *columns.named(["correct answer"]),
        ]  # last, so that a tie is no hit
    fields = [c for c in columns.all if c.name.split(".")[0] in _OPTIONS]
    rest = columns.without(*options, *fields)
    searched = columns if distractors else rest
    answer_columns = [column for column in searched.named(_RIGHT_OPTIONS) if column.values]
    if not (options and answer_columns):
        return None
    settings: dict[str, Any] = {"format": "label_words", "choices": _name_or_names(options)}
    settings["label"] = answer_columns[0].name
    keys = set(answer_columns[0].values)
    if {"A", "1"} <= keys and "0" not in keys:  # ARC numbers a few of its questions' options
        settings["labels"] = dict(enumerate("ABCDE", start=1))
    return _with_inputs(Layout(settings), rest.without(*answer_columns), answer_columns[0])


def _prompt_and_reply(columns: Columns) -> Layout | None:
    """Return a generation layout if there are prompt and reply columns, or else None.

    This covers Alpaca, Dolly, question and answer, prompt and completion, and preference pairs.
    """
    replies = [c for c in columns.named((*_REPLIES, *_MAYBE_REPLIES)) if any(c.cells)]
    if not replies:
        return None
    reply = replies[0]
    labels = _class_columns(columns.without(*replies))
    is_verdict = reply.key in ("completion", "output") and all(
        text.lower() in ("true", "false") for c in columns.named(["label"]) for text in c.values
    )
    if reply.key in _MAYBE_REPLIES:
        is_classified = reply.has_classes or any(map(_has_label_name, labels))
    else:
        is_labelled = bool(columns.named(_LABELS[:2])) and not is_verdict
        is_classified = is_labelled or (reply.has_classes and reply.has_few_values)
    if is_classified and reply.key != "chosen":
        return None
    layout = Layout({"format": "generation", "answer": reply.name})
    if reply.key != "answers" and not reply.chats and all(map(_is_json, filter(None, reply.cells))):
        layout.settings["metric"] = "json"  # or else it would be read as several right answers
    others = [*replies[1:], *(c for c in labels if _has_label_name(c) and c.key != "label")]
    if others:
        layout.remarks["answer"] = _could_also_be(others)
    not_inputs = columns.named(("rejected", "history", "function", *SYSTEM_COLUMNS, *TOOL_COLUMNS))
    # A notebook keeps the whole row, with a template applied, beside the columns it was made from.
    not_inputs += [
        c for c in columns.all if c.is_templated and c.key != "prompt" and _holds_whole_chats(c)
    ]
    return _with_inputs(layout, columns.without(*replies, *not_inputs), reply)


def _text_and_class(columns: Columns) -> Layout | None:
    """Return a classification layout if there are text and label columns, or else None.

    If a numeric label column has a duplicate with class names, the names are used.
    """
    candidates = list(
        {c.name: c for c in (*columns.named(_LABELS[:2]), *_class_columns(columns))}.values()
    )
    candidates = [c for c in candidates if not any(isinstance(cell, dict) for cell in c.cells)]
    if not candidates:
        return None
    label, *others = candidates
    twins = [c for c in others if _gives_away(c, label, True) and c.distinct == label.distinct]
    rest = columns.without(label, *twins)
    layout = Layout({"label": label.name})
    others = [column for column in others if column not in twins]
    if others:
        layout.remarks["label"] = _could_also_be(others)
    is_numbered = all(text.strip().isdecimal() for text in label.values)
    names = [twin for twin in twins if is_numbered and _has_label_name(twin)]
    if names:
        layout.settings["label"] = names[0].name
    return _with_inputs(layout, rest, label)


def _corpus(columns: Columns) -> Layout | None:
    """Return a language-modelling layout if there is one main column of prose, or else None."""
    prose = [column for column in columns.all if column.is_prose and column.key != "rejected"]
    named = Columns(prose).named(("text", "chosen", "content", "body"))
    if not (named or len(prose) == 1):
        return None
    remark = "there is no label or answer, so every token is trained on"
    return Layout({"format": "text", "text": (named or prose)[0].name}, {"format": remark})


_LAYOUTS: tuple[Callable[[Columns], Layout | None], ...] = (
    _whole_chats,
    _multiple_choice,
    _prompt_and_reply,
    _templated_chats,
    _text_and_class,
    _corpus,
)


def _with_inputs(layout: Layout, columns: Columns, target: Column) -> Layout | None:
    """Set a layout's `text` to the model's input columns. Return the layout, or None if none fit.

    The inputs are the columns with a usual name for text. Other prose is added for classification,
    or if no column has such a name. Among several inputs, any that leaks the `target` column is
    left out.
    """
    has_classes = "format" not in layout.settings
    usable = [c for c in columns.all if ((c.values or c.chats) and not c.is_technical) or c.chats]
    # A `subject` or `title` with few values is a topic, which a question does not need.
    named = [c for c in usable if c.key in _TEXTS and (has_classes or not _is_topic(c))]
    prose = [c for c in usable if c.is_prose or c.chats]
    inputs = [c for c in usable if c in named or (c in prose and (has_classes or not named))]
    lettered = [c for c in usable if any(map(str.isalpha, "".join(c.values[:20])))]
    inputs = inputs or sorted(lettered, key=lambda column: column.mean_words)[-1:]
    safe = [c for c in inputs if not (len(inputs) > 1 and _gives_away(c, target, has_classes))]
    if not safe:
        return None
    unused = [c.name for c in usable if c in (*prose, *inputs) and c not in safe]
    if unused:
        layout.remarks["text"] = f"without {format_names(unused)}, which may give the answer away"
    if not has_classes:  # an instruction comes first, and a question after what it asks about
        safe.sort(key=lambda column: (column.key != "instruction", column.key == "question"))
    layout.settings = {"text": _name_or_names(safe), **layout.settings}
    return layout


def _choose_prompt_form(settings: dict[str, Any], columns: Columns, has_template: bool) -> None:
    """Edit a generation task's `settings` in place, to choose between plain prompts and chats.

    The columns become `messages` if the rows have turns, a history or tools, or have a system
    prompt and the model has a chat template. Otherwise `chat` is set if the model has a template.
    """
    tools = [c for c in columns.named((*TOOL_COLUMNS, "function")) if any(c.cells)]
    if "messages" not in settings:
        texts = settings["text"] if isinstance(settings["text"], list) else [settings["text"]]
        system = [c.name for c in columns.named(SYSTEM_COLUMNS)[:1] if any(c.cells)]
        history = [c.name for c in columns.named(["history"])[:1] if any(c.cells)]
        parts = [*system, *history, *texts, settings["answer"]]
        has_turns = any(column.chats for column in columns.all if column.name in parts)
        if has_turns or history or tools or (system and has_template):
            del settings["text"], settings["answer"]
            settings["messages"] = parts
            if history:
                settings["replies"] = "all"
        else:
            if system:
                settings["text"] = system + texts
            if has_template:
                settings["chat"] = True
    if tools and tools[0].name not in TOOL_COLUMNS:
        settings["tools"] = tools[0].name


def _class_columns(columns: Columns) -> list[Column]:
    """Return the columns that could be class labels, likeliest first.

    Columns named like a label come first, and then those with few distinct values.
    """
    named = [c for c in columns.named(_LABELS) if 1 < c.distinct == len(c.values) < 5]
    found = [c for c in reversed(columns.all) if c.has_classes or c in named]
    return sorted(found, key=lambda c: (not _has_label_name(c), not c.has_few_values))


def _has_label_name(column: Column) -> bool:
    """Return whether a column's name has a usual word for a label, such as "class" or "answer"."""
    return not {*name_words(column.name), column.key}.isdisjoint((*_LABELS, "answer", "output"))


def _is_json(cell: Any) -> bool:
    """Return whether a cell is a JSON object, or a list that starts with one."""
    return isinstance(cell[0] if isinstance(cell, list) else cell, dict)


def _is_topic(column: Column) -> bool:
    """Return whether a column is a `subject` or `title` whose values repeat."""
    return column.key in ("subject", "title") and column.distinct < len(column.values)


def _gives_away(column: Column, target: Column, has_classes: bool) -> bool:
    """Return whether `column` leaks the label or answer that is in the `target` column."""
    return bool(
        label_leak(column.name, column.texts, target.texts, has_classes=has_classes, is_alone=False)
    )


def _could_also_be(others: list[Column]) -> str:
    """Return a remark that lists the other columns that could be the label or answer."""
    return f"a guess; it could also be {format_names([column.name for column in others])}"


def _name_or_names(columns: list[Column]) -> str | list[str]:
    """Return the name of a single column as a string, or the names of several as a list."""
    return [column.name for column in columns] if len(columns) > 1 else columns[0].name
