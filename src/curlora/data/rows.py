"""Read a table's columns as a task's texts and labels, and skip or refuse incomplete rows."""

from collections.abc import Container, Iterator, Sequence

from curlora.config import RowSource, TaskConfig
from curlora.data.cells import Texts, cell_text, label_key, parse_answers, parse_choices, parse_json
from curlora.data.chats import read_chats
from curlora.data.labels import read_classes, read_right_choices
from curlora.data.old_reading import is_old_reading
from curlora.data.parsed_columns import ParsedColumns, more_rows
from curlora.data.tables import Table, name_key
from curlora.data.templated import first_templated
from curlora.errors import InputError


class IncompleteRowsError(InputError):
    """Some rows lack a text or a label.

    `setting` names the setting that would skip those rows. `reason` says what is missing, and in
    how many rows.
    """

    setting: str
    reason: str


def read_labelled(
    task: TaskConfig, table: Table, known: Sequence[str], is_training: bool
) -> ParsedColumns:
    """Parse a table's rows into a task's inputs and labels, skipping or refusing incomplete rows.

    Args:
        task: Names the columns, and says whether incomplete rows may be skipped.
        table: The raw rows.
        known: Classes whose spelling is already settled.
        is_training: Whether these rows define the classes, and so get extra checks and notices.
    """
    rows = _read_inputs(task, table, has_replies=True)
    if task.messages:
        _pick_replies(task, rows)
    elif task.spec.generates:
        _read_answers(task, rows)
    elif task.spec.has_labels:
        _read_labels(task, rows, known, is_training)
    if task.group:
        rows.groups = table.read(task.group, "group", label_key)
    elif any(len(replies) > 1 for _, replies in rows.chats):
        rows.groups = [""] * len(table)  # the replies of one chat are not independent
    if task.spec.has_answers:
        _skip_unlabelled(task, rows)
    _skip_empty_texts(task, rows)
    if task.spec.generates and is_training:
        rows.notices += _preference_notices(task, table)
    return rows


def read_unlabelled(task: TaskConfig, table: Table) -> ParsedColumns:
    """Parse only a task's inputs from `table`, for prediction.

    Rows without text are left out of the result's `usable`.
    """
    rows = _read_inputs(task, table, has_replies=False)
    rows.skip(rows.without_text(), "no text")
    return rows


def input_columns(task: TaskConfig) -> list[str]:
    """Return the columns that a task's questions are read from."""
    if task.messages:
        return task.message_columns[:-1] or task.message_columns
    return [*task.text, *(task.choices or ())]


def wanted_columns(task: TaskConfig) -> list[str]:
    """Return the names of the columns that a task reads, with the label or answer column last."""
    if task.messages or not task.spec.has_answers:
        return task.message_columns or task.text
    return [*input_columns(task), task.answer if task.spec.generates else task.label]


def _read_inputs(task: TaskConfig, table: Table, has_replies: bool) -> ParsedColumns:
    """Parse each row's texts or chat, and any choices, leaving the labels empty.

    `has_replies` is False for rows to predict, which need no reply and may be blank.
    """
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows. Give a file that has some.")
    rows = ParsedColumns(table, [], [""] * len(table), range(len(table)), list(table.notices))
    if task.messages:
        rows.chats = [(chat, [chat.end]) for chat in read_chats(task, table, has_replies)]
        rows.texts = [chat.texts(chat.end) for chat, _ in rows.chats]
    else:
        setting = "prompt" if task.prompt else "text"
        columns = [table.read(name, setting, cell_text) for name in task.text]
        rows.texts = list(zip(*columns, strict=True))
        if not task.spec.has_head:  # a classifier may well be about chats
            _refuse_templated(task, table, columns)
    if task.choices:
        needed = range(len(table)) if has_replies else set(rows.usable) - set(rows.without_text())
        rows.extras["choices"] = _read_choices(task.choices, table, needed)
    return rows


def _refuse_templated(task: TaskConfig, table: Table, columns: list[list[str]]) -> None:
    """Raise if a column that is read as plain text has a chat template applied."""
    for name, texts in zip(task.text, columns, strict=True):
        row = first_templated(texts)
        if row is None:
            continue
        remedy = "Give the prompts without it. A task with `chat: true` applies it to them."
        if not task.spec.has_labels:
            messages = f"[{name}, {task.answer}]" if task.spec.generates else name
            remedy = (
                "If every row is such a chat, give the task `format: generation` and "
                f"`messages: {messages}` in place of its columns. If not, put the chats in a file "
                "of their own."
            )
        problem = "is in a chat template already, whose special tokens would be read as text"
        raise table.error(row, name, f"{problem}. {remedy}")


def _read_choices(columns: list[str], table: Table, needed: Container[int]) -> list[Texts]:
    """Return each row's choices, from one column of lists or from one column per choice.

    Raises `InputError` if a row whose index is in `needed` has an empty choice, or fewer than two.
    """
    if len(columns) == 1:
        choices = table.read(columns[0], "choices", parse_choices)
    else:
        cells = zip(*(table.read(name, "choices", cell_text) for name in columns), strict=True)
        choices = [_drop_trailing_blanks(options) for options in cells]
    for row, options in enumerate(choices):
        blanks = [number for number, option in enumerate(options) if not option.strip()]
        if row in needed and (blanks or len(options) < 2):
            column = columns[min([*blanks, len(options), len(columns) - 1])]
            problem = "has an empty choice" if blanks else "leaves fewer than two choices"
            raise table.error(row, column, f"{problem}. Fill it in, or delete the row.")
    return choices


def _drop_trailing_blanks(options: Texts) -> Texts:
    while options and not options[-1].strip():
        options = options[:-1]
    return options


def _pick_replies(task: TaskConfig, rows: ParsedColumns) -> None:
    """Select the assistant replies of each chat that are trained on or scored, updating `rows`.

    The task's `replies` setting selects all replies or only the last. Chats whose replies all have
    `weight: 0` are skipped.
    """
    zero_weight_rows = []
    context_replies = 0
    for row, (chat, _) in enumerate(rows.chats):
        replies = chat.replies
        ends_with_zero_weight = any("weight" in turn for turn in chat.messages[chat.end :])
        if task.replies == "last":
            replies = replies[-1:] if ends_with_zero_weight or chat.end in replies else []
            if replies:
                context_replies += len(chat.replies) - 1
        rows.chats[row] = (chat, replies)
        if replies:
            rows.texts[row] = chat.texts(replies[0])
            rows.labels[row] = "reply"  # a placeholder, which `Chat.example` replaces
        elif ends_with_zero_weight:
            zero_weight_rows.append(row)
    rows.skip(zero_weight_rows, "only replies with `weight: 0`")
    if context_replies:
        rows.notices.append(
            f"{rows.table.origin}: only each chat's last reply is trained on and scored, and "
            f"{context_replies:,} earlier replies are context. To use them too, set `replies: all`."
        )


def _read_answers(task: TaskConfig, rows: ParsedColumns) -> None:
    """Read a generation task's reference answers into `rows`, with the first as each row's label.

    An empty list of answers marks an unanswerable question. Such a row counts as unlabelled if
    `skip_unlabelled` is set, or if every row is unanswerable.
    """
    table = rows.table
    answers = table.read(
        task.answer, "answer", parse_json if task.metric == "json" else parse_answers
    )
    unanswerable = [row for row, right in enumerate(answers) if right == ("",)]
    if task.skip_unlabelled or len(unanswerable) == len(answers):
        answers = [right if any(right) else () for right in answers]
    elif unanswerable:
        rows.notices.append(
            f"{table.where(unanswerable[0])}: has an empty list of answers"
            f"{more_rows(unanswerable)}, so the right reply is to give none."
        )
    rows.extras["answers"] = answers
    rows.labels = [right[0] if right else "" for right in answers]


def _preference_notices(task: TaskConfig, table: Table) -> Iterator[str]:
    """Yield a notice if the task trains on `chosen`, and ignores a `rejected` column."""
    if table.matching("rejected") and "chosen" in map(name_key, wanted_columns(task)):
        yield (
            f"{table.origin}: holds preference pairs. `chosen` is trained on, and the "
            f"{len(table):,} replies in `rejected` are left out."
        )


def refuse_bad_replies(task: TaskConfig, table: Table, source: RowSource) -> None:
    """Raise `InputError` if replies that KTO-style data flags as bad would be used as references.

    There is no error if the source's `where` filters on the flag column, as the user has then
    chosen.

    Args:
        task: Names the columns that the task reads, which are never taken for flags.
        table: The rows that `where` has kept.
        source: Has the `where` setting.
    """
    if not task.spec.generates or is_old_reading():
        return
    used_columns = set(map(name_key, [*wanted_columns(task), *(source.where or ())]))
    for name in _kto_flag_columns(table):
        flags = table.read(name, "where", label_key)
        if name_key(name) not in used_columns and "0" in flags:
            raise table.error(
                flags.index("0"),
                name,
                "is false, which marks a bad reply in KTO's layout. To leave such rows out, give "
                f"the source `where: {{{name}: true}}`; to keep them, `where: {{{name}: [true, "
                "false]}`.",
            )


def _kto_flag_columns(table: Table) -> list[str]:
    """Return the true/false columns that flag each reply as good or bad, as in KTO's data."""
    named = (name for known in ("label", "kto_tag") for name in table.matching(known))
    spelled = {name: {str(cell).lower() for cell in table.column(name, "where")} for name in named}
    return [name for name, values in spelled.items() if values <= {"true", "false"}]


def _read_labels(
    task: TaskConfig, rows: ParsedColumns, known: Sequence[str], is_training: bool
) -> None:
    """Read each row's class, or the text of its right choice, into `rows.labels`."""
    table = rows.table
    if table.find(task.label, "label") in (table.find(name, "text") for name in task.text):
        raise InputError(
            f'{table.origin}: the column "{task.label}" is both the text and the label, so the '
            "model would be shown its answers. Change `text` or `label`."
        )
    if task.choices:
        rows.labels, notices = read_right_choices(task, table, rows.extras["choices"])
    else:
        rows.labels, notices = read_classes(task, table, known, is_training)
    rows.notices += notices


def _skip_unlabelled(task: TaskConfig, rows: ParsedColumns) -> None:
    """Skip the rows without a label if `skip_unlabelled` is set, and otherwise raise for them."""
    given = rows.extras.get("answers", rows.labels)
    missing = [row for row in rows.usable if not given[row]]
    if missing and not task.skip_unlabelled:
        column = wanted_columns(task)[-1]
        if task.messages:
            problem = "does not end with the assistant's reply"
        elif task.has_classes and "1" in str(rows.table.column(column, "label")[missing[0]]):
            problem = "holds -1, which stands for no label"
        else:
            problem = "is empty"
        raise _incomplete_rows_error(rows.table, missing, column, problem, "skip_unlabelled")
    rows.skip(missing, "no label")


def _skip_empty_texts(task: TaskConfig, rows: ParsedColumns) -> None:
    """Skip the rows without input text if `skip_empty` is set, and otherwise raise for them."""
    empty = rows.without_text()
    if empty and not task.skip_empty:
        column = wanted_columns(task)[0]
        raise _incomplete_rows_error(rows.table, empty, column, "is empty", "skip_empty")
    rows.skip(empty, "no text")


def _incomplete_rows_error(
    table: Table, rows: list[int], column: str, problem: str, setting: str
) -> IncompleteRowsError:
    """Return the error for `rows` whose `column` has a `problem`, which `setting` would skip."""
    remedy = f"Fill it in, or set `{setting}: true`."
    message = table.error(rows[0], column, f"{problem}{more_rows(rows)}. {remedy}")
    error = IncompleteRowsError(str(message))
    error.setting = setting
    error.reason = f"{column} {problem} in {len(rows):,} of the rows"
    return error
